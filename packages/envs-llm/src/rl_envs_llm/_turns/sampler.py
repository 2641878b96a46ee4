"""Generating a completion for each of some prompts."""

from collections.abc import Sequence
from typing import Annotated

import torch
from annotated_types import Interval
from torch import Tensor

from rl_core import UsageError, checked
from rl_envs_llm._chains import token_chains
from rl_envs_llm._env.text import decoder
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._model.decoder import Decoder
from rl_envs_llm._model.turn_ends import Message
from rl_envs_llm._turns.chat import ChatFormat
from rl_envs_llm._turns.episode import Call
from rl_envs_llm._turns.messages import Prompt, read_prompt


class Stops:
    """A turn ends at one of the model's `eos_token_ids`, or once it has one of some strings."""

    def __init__(self, lm: CausalLM, strings: Sequence[str]) -> None:
        if not all(strings):
            raise UsageError("a stop string is empty")
        self._tokenizer, self._decode = lm.tokenizer, decoder(lm.tokenizer)
        self._ends, self.strings = set(lm.eos_token_ids), tuple(strings)
        # A token is a byte at least, and one more is there for tokenizers that cut a first space.
        self._window = max((len(text.encode()) + 1 for text in strings), default=1)

    def reached(self, tokens: list[int]) -> bool:
        if tokens[-1] in self._ends or not self.strings:
            return tokens[-1] in self._ends
        text = self._decode(tokens[-self._window :])
        return any(string in text for string in self.strings)

    def finish(self, call: Call) -> Call:
        """Fill in the `text` and `truncated` of a call that has all its tokens."""
        said = call.tokens[:-1] if call.tokens[-1] in self._ends else call.tokens
        call.text = self._tokenizer.decode(said, skip_special_tokens=True)
        call.truncated = not self.reached(call.tokens)
        return call


class Sampler:
    """Generates with a model, and computes each prefix that the prompts share once.

    To sample elsewhere, subclass it and override `generate`.

    Args:
        model: The policy, whose `temperature`, `top_k` and `top_p` apply.
        batch_size: The most completions to generate at once, to bound memory.
    """

    @checked
    def __init__(
        self,
        model: CausalLM,
        *,
        batch_size: Annotated[int, Interval(ge=1, le=10**8)] | None = None,
    ) -> None:
        self.model, self.batch_size, self._chat = model, batch_size, ChatFormat(model)
        self._cache: tuple[object, Decoder] | None = None  # with the version of its weights

    @torch.no_grad()
    def generate(
        self,
        prompts: Sequence[str | list[Message] | list[int]],
        *,
        max_new_tokens: int | Sequence[int] = 64,
        stop: str | Sequence[str] = (),
        greedy: bool = False,
        noise: Sequence[Tensor] | None = None,
        continued: bool = False,
    ) -> list[Call]:
        """A call for each prompt, in order.

        Args:
            prompts: Each is a list of tokens; or a string or a list of messages, which goes
                through the chat template if there is one.
            max_new_tokens: The most tokens in a completion, for all or for each.
            stop: Strings that end a completion, as EOS does, and stay in its text.
            greedy: Take the likeliest tokens.
            noise: For each prompt, the uniform numbers that pick its tokens in turn. By default
                they come from torch's global generator.
            continued: Cache the sampled tokens too, for later prompts that go on from them.
        """
        if isinstance(prompts, str):
            raise UsageError("generate takes a list of prompts, not one string")
        stops = Stops(self.model, [stop] if isinstance(stop, str) else stop)
        limits = (
            [max_new_tokens] * len(prompts)
            if isinstance(max_new_tokens, int)
            else [*max_new_tokens]
        )
        if len(limits) != len(prompts) or min(limits, default=1) < 1:
            raise UsageError("max_new_tokens must be at least 1, for all prompts or for each")
        contexts = [self._context(x, f"prompt {row}", limits[row]) for row, x in enumerate(prompts)]
        draws = None
        if contexts and not greedy:
            rows = [*map(torch.rand, limits)] if noise is None else list(noise)
            draws = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
        calls, size = [], self.batch_size or max(len(contexts), 1)
        for part in (slice(start, start + size) for start in range(0, len(contexts), size)):
            own = None if draws is None else draws[part]
            with self.model.backbone.autocast(enabled=False):
                calls += self._decode(contexts[part], limits[part], stops, own, continued)
        return calls

    def release(self) -> None:
        """Free the cache. Until then, or until the weights change, later calls find prefixes."""
        self._cache = None

    def _context(self, prompt: str | list[Message] | list[int], place: str, new: int) -> list[int]:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
            tokens = prompt
            token_chains.check_range(torch.tensor(tokens), self.model.vocab_size, place)
        else:
            tokens = self._chat.prompt(Prompt(read_prompt(prompt, place), {}, place))
        self.model.check_fits(len(tokens), new, place)
        return tokens

    def _decode(
        self,
        contexts: list[list[int]],
        limits: list[int],
        stops: Stops,
        noise: Tensor | None,
        continued: bool,
    ) -> list[Call]:
        version = self.model.backbone.weights_version()
        if self._cache is None or self._cache[0] != version:
            self._cache = (version, self.model.decoder())
        cache, rows = self._cache[1], list(range(len(contexts)))
        tokens: list[list[int]] = [[] for _ in rows]
        log_probs: list[list[float]] = [[] for _ in rows]
        values: list[list[float]] = [[] for _ in rows]
        output = cache.start(contexts, max(limits) - 1, remember=continued)
        for step in range(max(limits)):
            picked = self.model.pick(output, None if noise is None else noise[rows, step, None])
            columns = (numbers.squeeze(1).tolist() for numbers in picked)
            for row, token, log_prob, value in zip(rows, *columns, strict=True):
                tokens[row].append(token)
                log_probs[row].append(log_prob)
                values[row].append(value)
            going = [
                place
                for place, row in enumerate(rows)
                if step + 1 < limits[row] and not stops.reached(tokens[row])
            ]
            if not (rows := [rows[place] for place in going]):
                break
            output = cache.advance(going, [tokens[row][-1] for row in rows])
        return [stops.finish(call) for call in map(Call, contexts, tokens, log_probs, values)]
