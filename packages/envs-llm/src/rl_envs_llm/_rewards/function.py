"""Calling a user's reward function, which asks for what it needs by parameter name."""

from __future__ import annotations

import functools
import inspect
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import rl_core
from rl_core import UsageError, did_you_mean
from rl_envs_llm._calling import call_all, users_line
from rl_envs_llm._rewards.classifier import Classifier, is_classifier

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

RewardSource = Callable[..., Any] | str
Sample = Mapping[str, Any]
BUILT_IN = ("prompt", "completion", "prompt_ids", "completion_ids")
_PLURAL = {"prompt": "prompts", "completion": "completions"}


class Named(dict[str, Any]):
    """A sample whose `extras` go only to a function that names them, and not into `**kwargs`."""

    extras: Sample = MappingProxyType({})
    as_messages = False


class Reward:
    """A function of one sample; or, if it has a parameter `completions`, of lists of them.

    Args:
        source: The function, its name, or a sequence-classification model or its name.
        device: Where to run such a model that is given by name.
    """

    def __init__(self, source: RewardSource, device: Any = "cpu") -> None:
        given: Any = _resolve(source, device) if isinstance(source, str) else source
        self._function: Any = Classifier(given) if is_classifier(given) else given
        if not callable(self._function):
            raise UsageError(f"the reward must be a function, not {reprlib.repr(self._function)}")
        inner = getattr(self._function, "func", self._function)  # of a functools.partial
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        signature = inspect.signature(getattr(self._function, "forward", self._function))
        parameters = signature.parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.wanted = {p.name for p in named}
        self._required = [p.name for p in named if p.default is p.empty]
        of_one = bool(self.wanted & _PLURAL.keys())
        plurals = {"completions", "environments", *(() if of_one else ["prompts"])}
        self._batched = bool(plurals & self.wanted)
        # TRL's `f(answer, **kwargs)` takes lists, but could as well take one sample's.
        self._may_be_batched = self._takes_all and not (self._batched or of_one)

    def check(self, offered: Collection[str], where: str) -> None:
        """Refuse a function that needs more than these names."""
        names = {_PLURAL.get(name, name) if self._batched else name for name in offered}
        for name in self._required:
            if name not in names:
                raise UsageError(
                    f"the reward {self.name} asks for {name!r}, which {where} does not have. "
                    f"{did_you_mean(name, names)}"
                )

    def __call__(self, samples: Sequence[Sample], labels: Sequence[str]) -> list[float]:
        """A finite number for each sample. `labels` say where each is from, for errors."""
        rows = zip(self.scores(samples, labels), samples, labels, strict=True)
        return [self._number(own.get("score"), sample, label) for own, sample, label in rows]

    def scores(self, samples: Sequence[Sample], labels: Sequence[str]) -> list[dict[str, float]]:
        """Each sample's "score", unless it gives None; with the other numbers of a dict."""
        values = self._call_together(samples, labels) if samples else []
        if values is None:
            values = self._call_each(samples, labels, self._arguments)
        results = []
        for value, sample, label in zip(values, samples, labels, strict=True):
            given = value if _has_score(value) else {"score": value}
            results.append({key: x for key in given if (x := finite(given[key])) is not None})
            if given["score"] is not None:
                self._number(given["score"], sample, label)
        return results

    def _number(self, value: Any, sample: Sample, label: str) -> float:
        if (number := finite(value)) is None:
            raise UsageError(
                f"the reward {self.name} returned {reprlib.repr(value)} for {label}"
                f"{_quote(sample)}; it must return a finite number, or a dict with one as 'score'"
            )
        return number

    def _call_each(
        self, samples: Sequence[Sample], labels: Sequence[str], arguments: Callable[..., Any]
    ) -> list[Any]:
        values = call_all([functools.partial(self._function, **arguments(x)) for x in samples])
        for value, sample, label in zip(values, samples, labels, strict=True):
            if isinstance(value, Exception):
                raise self._failure(value, f"{label}{_quote(sample)}") from value
        return values

    def _call_together(self, samples: Sequence[Sample], labels: Sequence[str]) -> Any:
        """None, if it is a function of one sample."""
        if not (self._batched or self._may_be_batched):
            return None
        (values,) = call_all([functools.partial(self._function, **self._lists(samples))])
        values = values.tolist() if hasattr(values, "tolist") else values
        fits = isinstance(values, list | tuple) and len(values) == len(samples)
        if self._may_be_batched:
            if not fits and self._gives_a_number(samples[0]):
                self._may_be_batched = False
                return None
            self._batched, self._may_be_batched = True, False
        if isinstance(values, Exception):
            self._call_each(samples, labels, lambda x: self._lists([x]))  # to find the row
            raise self._failure(values, f"the batch that starts with {labels[0]}") from values
        if not fits:
            raise UsageError(
                f"the reward {self.name} takes `completions`, so it must return a list of "
                f"{len(samples)} numbers, one for each; it returned {reprlib.repr(values)}"
            )
        return values

    def _gives_a_number(self, sample: Sample) -> bool:
        (value,) = call_all([functools.partial(self._function, **self._arguments(sample))])
        return value is None or _has_score(value) or finite(value) is not None

    def _arguments(self, sample: Sample) -> dict[str, Any]:
        extras = {k: x for k, x in getattr(sample, "extras", {}).items() if k in self.wanted}
        return extras | {k: x for k, x in sample.items() if self._takes_all or k in self.wanted}

    def _lists(self, samples: Sequence[Sample]) -> dict[str, Any]:
        rows = [Named({_PLURAL.get(k, k): x for k, x in sample.items()}) for sample in samples]
        for row, sample in zip(rows, samples, strict=True):
            row.extras = getattr(sample, "extras", {})
            # A conversation is answered by messages, as in TRL.
            if getattr(sample, "as_messages", False) or isinstance(row.get("prompts"), list):
                answer = [{"role": "assistant", "content": row["completions"]}]
                row["completions"] = row.extras.get("turns", answer)
        given = [self._arguments(row) for row in rows]
        names = dict.fromkeys(name for row in given for name in row)
        lists: dict[str, Any] = {name: [row.get(name) for row in given] for name in names}
        return lists | {name: x for name, x in given[0].items() if name == "log_metric"}

    def _failure(self, error: Exception, where: str) -> UsageError:
        return UsageError(f"the reward {self.name} raised {error!r} for {where}{users_line(error)}")


def _has_score(value: object) -> bool:
    return isinstance(value, Mapping) and "score" in value


def finite(value: Any) -> float | None:
    """`value` as a number that is small enough to learn from, if it is one."""
    try:
        return float(value) if not isinstance(value, str) and abs(float(value)) < 1e30 else None
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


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


def _resolve(source: str, device: Any) -> Callable[..., Any]:
    """A `reward` component's name, `file.py:function`, `module:function`, or a model's name."""
    if source.endswith(".py"):
        raise UsageError(f"the reward {source!r} must name a function, as in '{source}:score'")
    if ":" in source:
        return rl_core.load("reward", source)
    plugins = rl_core.list_plugins()
    names = {x.name for x in plugins} | {x.name for each in plugins for x in each.components}
    if source.partition("/")[0] not in names and ("/" in source or rl_core.find_file(source)):
        return Classifier(source, device=device)
    return rl_core.make("reward", source)
