"""Calling a user's reward function, which asks for what it needs by parameter name."""

from __future__ import annotations

import inspect
import reprlib
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import rl_core
from rl_core import UsageError, did_you_mean

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

RewardSource = Callable[..., Any] | str
Sample = Mapping[str, Any]
BUILT_IN = ("prompt", "completion", "prompt_ids", "completion_ids")
_PLURAL = {"prompt": "prompts", "completion": "completions"}


class Reward:
    """A function of one sample; or, if it has a parameter `completions`, of lists of them."""

    def __init__(self, source: RewardSource) -> None:
        self._function = _resolve(source) if isinstance(source, str) else source
        if not callable(self._function):
            raise UsageError(f"the reward must be a function, not {reprlib.repr(self._function)}")
        self.name = getattr(self._function, "__name__", type(self._function).__name__)
        signature = inspect.signature(getattr(self._function, "forward", self._function))
        parameters = signature.parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self._wanted = {p.name for p in named}
        self._required = [p.name for p in named if p.default is p.empty]
        self._batched = "completions" in self._wanted

    def check(self, offered: Collection[str], where: str) -> None:
        """Refuse a function that needs more than these names."""
        names = {self._spell(name) for name in offered}
        for name in self._required:
            if name not in names:
                raise UsageError(
                    f"the reward {self.name} asks for {name!r}, which {where} does not have. "
                    f"{did_you_mean(name, names)}"
                )

    def __call__(self, samples: Sequence[Sample], labels: Sequence[str]) -> list[float]:
        """A finite number for each sample. `labels` say where each is from, for errors."""
        if self._batched and samples:
            values = self._call_together(samples, labels)
        else:
            values = [self._call(x, x, label) for x, label in zip(samples, labels, strict=True)]
        return [self._number(*each) for each in zip(values, samples, labels, strict=True)]

    def _spell(self, name: str) -> str:
        return _PLURAL.get(name, name) if self._batched else name

    def _select(self, values: Sample) -> dict[str, Any]:
        return {k: v for k, v in values.items() if self._takes_all or k in self._wanted}

    def _call(self, arguments: Sample, sample: Sample, label: str) -> Any:
        try:
            return self._function(**self._select(arguments))
        except Exception as error:
            raise self._failure(error, f"{label}{_quote(sample)}") from error

    def _call_together(self, samples: Sequence[Sample], labels: Sequence[str]) -> Sequence[Any]:
        try:
            values = self._function(**self._select(self._columns(samples)))
        except Exception as error:
            for sample, label in zip(samples, labels, strict=True):  # to find the row
                self._call(self._columns([sample]), sample, label)
            raise self._failure(error, f"the batch that starts with {labels[0]}") from error
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(samples):
            raise UsageError(
                f"the reward {self.name} takes `completions`, so it must return a list of "
                f"{len(samples)} numbers, one for each; it returned {reprlib.repr(values)}"
            )
        return values

    def _columns(self, samples: Sequence[Sample]) -> dict[str, list[Any]]:
        names = dict.fromkeys(name for sample in samples for name in sample)
        columns = {self._spell(name): [sample.get(name) for sample in samples] for name in names}
        for row, prompt in enumerate(columns.get("prompts", ())):
            if isinstance(prompt, list):  # a conversation is answered by messages, as in TRL
                text = columns["completions"][row]
                columns["completions"][row] = [{"role": "assistant", "content": text}]
        return columns

    def _failure(self, error: Exception, where: str) -> UsageError:
        frames = traceback.extract_tb(error.__traceback__)[1:2]  # the user's own line
        place = "".join(f"\n  at {x.filename}, line {x.lineno}: {x.line}" for x in frames)
        return UsageError(f"the reward {self.name} raised {error!r} for {where}{place}")

    def _number(self, value: Any, sample: Sample, label: str) -> float:
        try:
            if not isinstance(value, str) and abs(float(value)) < 1e30:
                return float(value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            pass
        raise UsageError(
            f"the reward {self.name} returned {reprlib.repr(value)} for {label}{_quote(sample)}; "
            "it must return a finite number"
        )


def describe(
    prompt: list[int], completion: list[int], tokenizer: PreTrainedTokenizerBase | None
) -> dict[str, Any]:
    """What a reward can ask for about any chain."""
    sample: dict[str, Any] = {"prompt_ids": prompt, "completion_ids": completion}
    if tokenizer is not None:
        sample["prompt"] = tokenizer.decode(prompt, skip_special_tokens=True)
        sample["completion"] = tokenizer.decode(completion, skip_special_tokens=True)
    return sample


def _quote(sample: Sample) -> str:
    completion = sample.get("completion", sample["completion_ids"])
    return f", on the completion {completion[:80]!r}{'...' * (len(completion) > 80)}"


def _resolve(source: str) -> Callable[..., Any]:
    """A `reward` component's name, `file.py:function` or `module:function`."""
    if source.endswith(".py"):
        raise UsageError(f"the reward {source!r} must name a function, as in '{source}:score'")
    return rl_core.load("reward", source) if ":" in source else rl_core.make("reward", source)
