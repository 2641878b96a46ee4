"""What the three searches share: the model behind a cache, the scoring, and the result."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, NamedTuple

import torch
from annotated_types import Interval
from torch import Tensor, nn

from rl_core import checked
from rl_envs_llm._chains import token_chains
from rl_envs_llm._forest.forest import PrefixForest
from rl_envs_llm._model import probe, sampling
from rl_envs_llm._model.backbone import Output, joined
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._model.decoder import CachedDecoder
from rl_envs_llm._rewards.function import BUILT_IN, Reward, RewardSource, Sample
from rl_envs_llm._turns.chat import ChatFormat
from rl_envs_llm._turns.messages import Prompt, read_prompt

Model = str | os.PathLike[str] | nn.Module
Tokens = tuple[int, ...]
MAX_ROWS = 64  # in one forward pass


class Chain(NamedTuple):
    """One completion. `id` is that of the prompt and the completion together."""

    text: str
    tokens: list[int]
    score: float
    log_prob: float
    id: int


@dataclass(frozen=True)
class SearchResult:
    """What a search found.

    Attributes:
        chains: The distinct completions, best first, with `text`, `tokens`, `score`, `log_prob`
            and `id`.
        forest: Every chain that was tried. Each completion's score is backed up along its path.
        root: The prompt's id.
        tokens_computed: How many tokens went through the model.
        peak_cache_bytes: The most keys and values held at once.
    """

    chains: list[Chain]
    forest: PrefixForest = field(repr=False)
    root: int
    tokens_computed: int
    peak_cache_bytes: int


class Search:
    """A search under way. Its options are those of every search; `beam_search` explains them."""

    @checked
    def __init__(
        self,
        model: Model,
        prompt: Any,
        *,
        max_new_tokens: Annotated[int, Interval(ge=1, le=100_000)] = 16,
        reward: RewardSource | None = None,
        length_penalty: Annotated[float, Interval(ge=-10, le=10)] = 1.0,
        eos_token_id: int | Sequence[int] | None = None,
        chat: bool | None = None,
        cache_mb: Annotated[float, Interval(gt=0, le=2**20)] = 1024,
    ) -> None:
        self._content = read_prompt(prompt, "the prompt")
        self.reward = None if reward is None else Reward(reward)
        if self.reward:
            self.reward.check(BUILT_IN, "a search")
        # Nothing trains here, so a loaded model may stay in half precision.
        dtype: Any = "bfloat16" if isinstance(model, nn.Module) else "float32"
        lm = model if isinstance(model, CausalLM) else CausalLM(model, dtype=dtype)
        self._tokenizer, self._backbone = lm.tokenizer, lm.backbone
        self.prompt = tuple(
            ChatFormat(lm, chat=chat).prompt(Prompt(self._content, {}, "the search"))
        )
        lm.check_fits(len(self.prompt), max_new_tokens, "the prompt")
        self.max_new_tokens, self.length_penalty = max_new_tokens, length_penalty
        ends = torch.tensor(lm.eos_token_ids if eos_token_id is None else eos_token_id).flatten()
        token_chains.check_range(ends, lm.vocab_size, "eos_token_id")
        self.ends = set(ends.tolist())

        self._decoder = probe.make_decoder(self._backbone, max_bytes=int(cache_mb * 2**20))
        self._latest: dict[Tokens, int] = {}  # the decoder's chains, and how far they may grow
        self._rows = self._room = 0
        self.batch_size = MAX_ROWS
        if isinstance(self._decoder, CachedDecoder):
            longest = len(self.prompt) + max_new_tokens - 1
            self._decoder.cache.check_fits(longest)
            # So many chains can grow side by side, and none pushes another out of the cache.
            self.batch_size = min(self._decoder.cache.capacity // longest, MAX_ROWS)
        self._computed_before = self._backbone.tokens_computed
        self._forest = PrefixForest()
        self._root = int(self._forest.insert(self.prompt))
        self._rewards: dict[Tokens, float] = {}
        self._found: dict[Tokens, Chain] = {}

    @torch.no_grad()
    def log_probs(self, completions: Sequence[Tokens]) -> Tensor:
        """The log-probabilities of each completion's next token, `[completions, vocabulary]`."""
        starts = range(0, len(completions), self.batch_size)
        output = joined([self._output(completions[i : i + self.batch_size]) for i in starts])
        result = sampling.log_probs(output.logits, 1.0)
        sampling.refuse_nan(result[:, 0])
        return result

    def _output(self, completions: Sequence[Tokens]) -> Output:
        parents = [self._latest.get(tokens[:-1], -1) if tokens else -1 for tokens in completions]
        self._latest = {tokens: row for row, tokens in enumerate(completions)}
        if self._room and min(parents) >= 0 and len(parents) <= self._rows:
            self._room -= 1
            return self._decoder.advance(parents, [tokens[-1] for tokens in completions])
        self._rows, self._room = len(parents), self.max_new_tokens - 1 - max(map(len, completions))
        return self._decoder.start([self.prompt + tokens for tokens in completions], self._room)

    def is_over(self, tokens: Tokens) -> bool:
        return len(tokens) >= self.max_new_tokens or (bool(tokens) and tokens[-1] in self.ends)

    def scores(self, completions: Sequence[Tokens], log_probs: Sequence[float]) -> list[float]:
        if self.reward is None:
            pairs = zip(completions, log_probs, strict=True)
            return [total / len(tokens) ** self.length_penalty for tokens, total in pairs]
        new = [tokens for tokens in dict.fromkeys(completions) if tokens not in self._rewards]
        self._rewards.update(zip(new, self.reward([*map(self._sample, new)]), strict=True))
        return [self._rewards[tokens] for tokens in completions]

    def _sample(self, tokens: Tokens) -> Sample:
        sample = Sample.of_chain("the prompt", [*self.prompt], [*tokens], self._tokenizer)
        sample.values["prompt"] = self._content
        if isinstance(self._content, list):
            sample.messages = [{"role": "assistant", "content": sample.values["completion"]}]
        return sample

    def record(self, completions: Iterable[Tokens]) -> Tensor:
        """Put chains in the forest, and return their ids."""
        return self._forest.insert(*token_chains.pad_left([self.prompt + x for x in completions]))

    def finish(self, completions: Sequence[Tokens], log_probs: Sequence[float]) -> list[float]:
        """Count whole completions among those found, and return their scores."""
        scores, ids = self.scores(completions, log_probs), self.record(completions)
        self._forest.backup(ids, scores)
        for tokens, score, total, key in zip(
            completions, scores, log_probs, ids.tolist(), strict=True
        ):
            text = self._tokenizer.decode(list(tokens), skip_special_tokens=True)
            self._found.setdefault(tokens, Chain(text, list(tokens), score, total, key))
        return scores

    def result(self) -> SearchResult:
        return SearchResult(
            sorted(self._found.values(), key=lambda x: (x.score, x.log_prob), reverse=True),
            self._forest,
            self._root,
            self._backbone.tokens_computed - self._computed_before,
            self._decoder.peak_bytes if isinstance(self._decoder, CachedDecoder) else 0,
        )
