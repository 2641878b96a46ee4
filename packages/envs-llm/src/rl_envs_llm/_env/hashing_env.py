"""The hashing env."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
import torch
from annotated_types import Interval
from tensordict import NonTensorData, NonTensorStack, TensorDict, TensorDictBase
from torch import Tensor

from rl_core import Categorical, Composite, Env, Unbounded, UsageError, checked
from rl_envs_llm._chains import token_chains
from rl_envs_llm._chains.hashing import MAX_VOCAB, ChainHash, HashingModule, extend_ids, prefix_ids
from rl_envs_llm._env.text import decoder, extend_texts
from rl_envs_llm._rewards.function import BUILT_IN, Reward, RewardSource, Sample

Key = str | tuple[str, ...]


class LLMHashingEnv(Env):
    """Chains of tokens. An action appends one, and `hashing` is an id of the chain alone.

    All state is in the TensorDict: the tokens `[*batch, length]`, their `attention_mask`,
    `hashing`, `length`, `prompt_length` and `text`. So any batch can be stepped, and one state
    many times. The specs take the batch size of the latest reset.

    Args:
        vocab_size: How many tokens there are; by default the tokenizer's, with those added to it.
        tokenizer: A Hugging Face tokenizer.
        hashing_module: Gives the ids, with the interface of the default, `ChainHash`.
        observation_key: Where the tokens are.
        text_output: Whether to give the decoded chain; by default, if there is a tokenizer.
        text_key: Where to put it.
        eos_token_id: The token or tokens that end an episode, or none.
        max_length: Truncate a chain that has this many tokens, the prompt's included.
        reward: Scores a chain when it ends. A function that asks by parameter name for any of
            `prompt`, `completion`, `prompt_ids` and `completion_ids`; or "file.py:function".
    """

    @checked
    def __init__(
        self,
        vocab_size: Annotated[int, Interval(ge=1, le=MAX_VOCAB)] | None = None,
        *,
        tokenizer: Any = None,
        hashing_module: HashingModule | None = None,
        observation_key: Key = "observation",
        text_output: bool | None = None,
        text_key: Key = "text",
        eos_token_id: int | Sequence[int] | Literal["tokenizer"] | None = "tokenizer",
        max_length: Annotated[int, Interval(ge=2, lt=2**31)] | None = None,
        reward: RewardSource | None = None,
    ) -> None:
        if tokenizer is None and (vocab_size is None or text_output):
            need = "text_output needs" if text_output else "the env needs a vocab_size or"
            raise UsageError(f"{need} a tokenizer")
        if isinstance(tokenizer, str):
            raise UsageError(
                f"tokenizer must be an object: AutoTokenizer.from_pretrained({tokenizer!r})"
            )
        self.vocab_size = vocab_size or len(tokenizer)
        self.tokenizer, self.max_length = tokenizer, max_length
        self.hashing_module = ChainHash() if hashing_module is None else hashing_module
        self.observation_key, self.text_key = observation_key, text_key
        self.text_output = tokenizer is not None if text_output is None else text_output
        self._decode: Any = decoder(tokenizer) if self.text_output else None
        eos: Any = eos_token_id
        if isinstance(eos, str):
            eos = getattr(tokenizer, "eos_token_id", None)
        eos = torch.tensor([] if eos is None else eos, dtype=torch.int64).flatten()
        token_chains.check_range(eos, self.vocab_size, "eos_token_id")
        self._eos: list[int] = eos.tolist()
        self._pad = next(iter(self._eos), 0)
        self._reward = None if reward is None else Reward(reward)
        if self._reward and tokenizer is None:
            self._reward.check(["prompt_ids", "completion_ids"], "an env with no tokenizer")
        elif self._reward:
            self._reward.check(BUILT_IN, "a chain")
        self._set_specs(torch.Size())

    def _set_specs(self, batch: torch.Size) -> None:
        self.batch_size = batch
        self.action_spec = Categorical(self.vocab_size, (*batch, 1))
        *outer, name = _path(self.observation_key)
        tokens: dict[str, Any] = {name: _Growing(self.vocab_size, (*batch, -1))}
        for name in reversed(outer):
            tokens = {name: Composite(tokens, shape=batch)}
        numbers = Unbounded((*batch, 1), dtype=torch.int64)
        self.observation_spec = Composite(
            {**tokens, **dict.fromkeys(("hashing", "length", "prompt_length"), numbers)},
            attention_mask=_Growing(2, (*batch, -1), dtype=torch.bool),
            shape=batch,
        )

    def make_tensordict(self, prompt: str | Sequence[str]) -> TensorDictBase:
        """The state after a reset to one prompt, or to a batch of prompts of any lengths."""
        if self.tokenizer is None:
            raise UsageError("make_tensordict needs a tokenizer; without one, reset takes tokens")
        texts = [prompt] if isinstance(prompt, str) else list(prompt)
        if not texts:
            raise UsageError("there are no prompts")
        for row, text in enumerate(texts):
            if not isinstance(text, str) or not text:
                fault = "empty" if text == "" else f"not a string but {type(text).__name__}"
                where = "" if isinstance(prompt, str) else f" of row {row}"
                raise UsageError(f"the prompt{where} is {fault}")
        tokens, mask = token_chains.pad_left(self.tokenizer(texts)["input_ids"], self._pad)
        td = TensorDict({self.observation_key: tokens, "attention_mask": mask}, [len(texts)])
        return LLMHashingEnv.reset(self, td[0] if isinstance(prompt, str) else td)

    def reset(self, td: TensorDictBase | None = None) -> TensorDictBase:
        """Start from the tokens in `td`, which come back padded on the left.

        If `td` is a state with `_reset`, the marked rows go back to their prompts instead.
        """
        if td is None or td.get(self.observation_key, None) is None:
            raise UsageError(
                f"reset needs prompts: a TensorDict with tokens under {self.observation_key!r}, "
                "such as make_tensordict gives"
            )
        tokens = token_chains.integers(td.get(self.observation_key), "a prompt's tokens")
        if not tokens.ndim:
            raise UsageError("a prompt's tokens must have shape [*batch, length], not []")
        mask = token_chains.read_mask(td.get("attention_mask", None), tokens)
        partial = "_reset" in td and "prompt_length" in td
        if partial:
            mask = mask & ~(td["_reset"] & (mask.cumsum(-1) > td["prompt_length"]))
        length = mask.sum(-1, keepdim=True)
        prompt_length = td["prompt_length"] if partial else length.clone()
        self._check_lengths(prompt_length)
        from_start, _ = token_chains.align(tokens, mask, "start")
        token_chains.check_range(from_start, self.vocab_size, "the prompt")
        tokens, mask = token_chains.align(tokens, mask, "end", self._pad)
        state = {
            self.observation_key: tokens.clone(),
            "attention_mask": mask.clone(),
            "hashing": prefix_ids(self.hashing_module, from_start).gather(-1, length - 1),
            "length": length,
            "prompt_length": prompt_length,
        }
        for flag in ("done", "terminated", "truncated"):
            state[flag] = torch.zeros_like(length, dtype=torch.bool)
        batch = tokens.shape[:-1]
        if self.text_output:
            texts = [self._decode(chain) for chain in token_chains.unpad(tokens, mask)]
            state[self.text_key] = _stack(texts, batch)
        if batch != self.batch_size:
            self._set_specs(batch)
        return TensorDict(state, batch, device=td.device)

    def _check_lengths(self, length: Tensor) -> None:
        for *row, _ in (length == 0).nonzero()[:1].tolist():
            raise UsageError(f"the prompt{token_chains.of_row(row)} is empty")
        for *row, _ in (length >= (self.max_length or math.inf)).nonzero()[:1].tolist():
            raise UsageError(
                f"the prompt{token_chains.of_row(row)} has {length[*row, 0].item():,} tokens, "
                f"which leaves no room under max_length = {self.max_length:,}"
            )

    def step(self, td: TensorDictBase) -> TensorDictBase:
        """Append `action`, `[*batch, 1]`. A row that is already `done` stays, with `mask` false."""
        following = self._append(td)
        ended = following["done"]
        reward = torch.zeros_like(ended, dtype=torch.float32)
        if self._has_reward:
            ended = ended & ~td["done"] if "done" in td else ended
            reward[ended] = self._score(following, ended.squeeze(-1))
        return td.set("next", following.set("reward", reward))

    @property
    def _has_reward(self) -> bool:
        return self._reward is not None

    def _append(self, td: TensorDictBase) -> TensorDictBase:
        """The following state, without its reward."""
        try:
            tokens, mask, ids = td[self.observation_key], td["attention_mask"], td["hashing"]
            length, prompt_length, action = td["length"], td["prompt_length"], td["action"]
            texts = td.get(self.text_key).tolist() if self.text_output else None
        except (KeyError, AttributeError) as error:
            missing = error.args[0] if isinstance(error, KeyError) else f"no {self.text_key!r}"
            raise UsageError(f"step needs a state from reset and an action: {missing}") from None
        if action.shape != ids.shape:
            raise UsageError(f"'action' has shape {list(action.shape)}, expected {list(ids.shape)}")
        action = token_chains.integers(action, "actions")
        stays = td.get("done", None)
        real = torch.ones_like(action, dtype=torch.bool) if stays is None else ~stays
        if stays is not None:
            td.set("mask", real)
            stays = stays if stays.any() else None
        if stays is not None:
            action = action.masked_fill(stays, self._pad)
        token_chains.check_range(action, self.vocab_size, "the action")

        following = extend_ids(self.hashing_module, ids, length, action)
        length = length + real
        terminated, truncated = torch.zeros_like(real), self._at_limit(length, prompt_length)
        for token in self._eos:
            terminated |= action == token
            truncated &= ~terminated
        done = terminated | truncated
        if stays is not None:
            following, done = ids.where(stays, following), done | stays
            terminated = td.get("terminated", stays).where(stays, terminated)
            truncated = td.get("truncated", real).where(stays, truncated)
        tokens, mask = torch.cat([tokens, action], -1), torch.cat([mask, real], -1)
        state = {
            self.observation_key: tokens,
            "attention_mask": mask,
            "hashing": following,
            "length": length,
            "prompt_length": prompt_length,
            "terminated": terminated,
            "truncated": truncated,
            "done": done,
        }
        if texts is not None:
            rows = [x.reshape(-1, x.shape[-1]) for x in (tokens, mask)]
            texts = extend_texts(self._decode, _flatten(texts, td.ndim), *rows)
            state[self.text_key] = _stack(texts, td.batch_size)
        return TensorDict(state, td.batch_size, device=td.device)

    def _at_limit(self, length: Tensor, prompt_length: Tensor) -> Tensor:
        if self.max_length is None:
            return torch.zeros_like(length, dtype=torch.bool)
        return length >= self.max_length

    def _score(self, state: TensorDictBase, rows: Tensor) -> Tensor:
        """The rewards of the chains that `rows` marks."""
        assert self._reward is not None
        chains = token_chains.unpad(
            state[self.observation_key][rows], state["attention_mask"][rows]
        )
        starts = state["prompt_length"][rows].flatten().tolist()
        places = [f"the chain{token_chains.of_row(row)}" for row in rows.nonzero().tolist()]
        samples = [
            Sample.of_chain(place, chain[:start], chain[start:], self.tokenizer)
            for place, chain, start in zip(places, chains, starts, strict=True)
        ]
        return torch.tensor(self._reward(samples), dtype=torch.float32, device=rows.device)


class _Growing(Categorical):
    """Choices along a last axis of any length, which the shape gives as -1."""

    def _sized(self, length: int) -> Categorical:
        return Categorical(self.n, (*self.shape[:-1], length), dtype=self.dtype)

    def rand(self, shape: int | Sequence[int] = ()) -> Tensor:
        return self._sized(1).rand(shape)

    def zero(self, shape: int | Sequence[int] = ()) -> Tensor:
        return self._sized(1).zero(shape)

    def is_in(self, value: Any) -> bool:
        return getattr(value, "ndim", 0) > 0 and self._sized(value.shape[-1]).is_in(value)


def _path(key: Key) -> tuple[str, ...]:
    return (key,) if isinstance(key, str) else key


def _flatten(texts: Any, depth: int) -> list[str]:
    return texts if depth == 1 else np.array(texts, dtype=object).ravel().tolist()


def _stack(texts: list[str], batch: Sequence[int]) -> Any:
    if len(batch) < 2:
        return NonTensorStack(*texts) if batch else NonTensorData(texts[0])
    size = math.prod(batch[1:])
    parts = [_stack(texts[i : i + size], batch[1:]) for i in range(0, len(texts), size)]
    return NonTensorStack(*parts)
