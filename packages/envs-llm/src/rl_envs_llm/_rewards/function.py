"""Calling a user's reward function, which asks for what it needs by parameter name."""

from __future__ import annotations

import functools
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

import rl_core
from rl_core import UsageError
from rl_envs_llm._calling import Parameters, call_all, users_line
from rl_envs_llm._rewards.classifier import Classifier, is_classifier

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

RewardSource = Callable[..., Any] | str
BUILT_IN = ("prompt", "completion", "prompt_ids", "completion_ids")
_PLURAL = {"prompt": "prompts", "completion": "completions"}


@dataclass
class Sample:
    """What a reward can be told of one completion.

    Attributes:
        place: Where its prompt is from, for errors.
        values: The arguments that a function may name, or take as `**kwargs`.
        extras: Further arguments, which only a function that names them gets.
        messages: The completion as a function of lists gets it, where that is not a string.
    """

    place: str
    values: dict[str, Any]
    extras: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, Any]] | None = None

    @classmethod
    def of_chain(
        cls,
        place: str,
        prompt: list[int],
        completion: list[int],
        tokenizer: PreTrainedTokenizerBase | None,
    ) -> Sample:
        """A sample of some tokens, with their text if there is a tokenizer."""
        values: dict[str, Any] = {"prompt_ids": prompt, "completion_ids": completion}
        if tokenizer is not None:
            values["prompt"] = tokenizer.decode(prompt, skip_special_tokens=True)
            values["completion"] = tokenizer.decode(completion, skip_special_tokens=True)
        return cls(place, values)

    def __str__(self) -> str:
        text = self.values.get("completion", self.values["completion_ids"])
        return f"{self.place}, on the completion {text[:80]!r}{'...' * (len(text) > 80)}"


class Reward:
    """A function of one sample; or, if it has a parameter `completions`, of lists of them.

    Args:
        source: The function, its name, or a sequence-classification model or its name.
        device: Where to run such a model that is given by name.
    """

    def __init__(self, source: RewardSource, device: torch.device | str = "cpu") -> None:
        given: Any = _resolve(source, device) if isinstance(source, str) else source
        self._function: Callable[..., Any] = Classifier(given) if is_classifier(given) else given
        if not callable(self._function):
            raise UsageError(f"the reward must be a function, not {reprlib.repr(self._function)}")
        inner = getattr(self._function, "func", self._function)  # of a functools.partial
        self.name: str = getattr(inner, "__name__", type(inner).__name__)
        called = getattr(self._function, "forward", self._function)  # of an nn.Module
        self.parameters = Parameters(called, f"the reward {self.name}")
        of_one = bool(self.parameters.names & _PLURAL.keys())
        plurals = {"completions", "environments", *(() if of_one else ["prompts"])}
        self._batched = bool(plurals & self.parameters.names)
        # TRL's `f(answer, **kwargs)` takes lists, but could as well take one sample's values.
        self._may_be_batched = self.parameters.takes_all and not (self._batched or of_one)

    def check(self, offered: Collection[str], where: str) -> None:
        """Refuse a function that needs more than these names."""
        names = {_PLURAL.get(name, name) for name in offered} if self._batched else offered
        self.parameters.check(names, where)

    def __call__(self, samples: Sequence[Sample]) -> list[float]:
        """A finite number for each sample."""
        pairs = zip(self.scores(samples), samples, strict=True)
        return [self._number(scores.get("score"), sample) for scores, sample in pairs]

    def scores(self, samples: Sequence[Sample]) -> list[dict[str, float]]:
        """Each sample's numbers by name. Its "score" is among them, unless the reward gave None."""
        results = self._call_together(samples) if samples else []
        if results is None:
            results = self._call_each(samples, self._arguments)
        for result, sample in zip(results, samples, strict=True):
            if (score := score_of(result)) is not None:
                self._number(score, sample)
        return [*map(numbers_of, results)]

    def _number(self, value: object, sample: Sample) -> float:
        if (number := finite(value)) is None:
            raise UsageError(
                f"the reward {self.name} returned {reprlib.repr(value)} for {sample}; it must "
                "return a finite number, or a dict with one as 'score'"
            )
        return number

    def _call_each(
        self, samples: Sequence[Sample], arguments: Callable[[Sample], dict[str, Any]]
    ) -> list[Any]:
        results = call_all([functools.partial(self._function, **arguments(x)) for x in samples])
        for result, sample in zip(results, samples, strict=True):
            if isinstance(result, Exception):
                raise self._failure(result, str(sample)) from result
        return results

    def _call_together(self, samples: Sequence[Sample]) -> Sequence[Any] | None:
        """The results of one call with lists; or None, if it is a function of one sample."""
        if not (self._batched or self._may_be_batched):
            return None
        (results,) = call_all([functools.partial(self._function, **self._lists(samples))])
        results = results.tolist() if hasattr(results, "tolist") else results
        fits = isinstance(results, list | tuple) and len(results) == len(samples)
        if self._may_be_batched:
            self._batched = fits or not self._gives_a_number(samples[0])
            self._may_be_batched = False
            if not self._batched:
                return None
        if isinstance(results, Exception):
            self._call_each(samples, lambda sample: self._lists([sample]))  # to find the row
            where = f"the batch that starts with {samples[0].place}"
            raise self._failure(results, where) from results
        if not fits:
            raise UsageError(
                f"the reward {self.name} takes `completions`, so it must return a list of "
                f"{len(samples)} numbers, one for each; it returned {reprlib.repr(results)}"
            )
        return results

    def _gives_a_number(self, sample: Sample) -> bool:
        (result,) = call_all([functools.partial(self._function, **self._arguments(sample))])
        return result is None or _has_score(result) or finite(result) is not None

    def _arguments(self, sample: Sample) -> dict[str, Any]:
        return self.parameters.select(sample.values, sample.extras)

    def _lists(self, samples: Sequence[Sample]) -> dict[str, Any]:
        """The arguments of a function of lists. Only `log_metric` is not a list."""
        rows = []
        for sample in samples:
            values = {_PLURAL.get(name, name): value for name, value in sample.values.items()}
            if sample.messages is not None:
                values["completions"] = sample.messages
            rows.append(self.parameters.select(values, sample.extras))
        names = dict.fromkeys(name for row in rows for name in row)
        lists: dict[str, Any] = {name: [row.get(name) for row in rows] for name in names}
        return lists | {name: x for name, x in rows[0].items() if name == "log_metric"}

    def _failure(self, error: Exception, where: str) -> UsageError:
        return UsageError(f"the reward {self.name} raised {error!r} for {where}{users_line(error)}")


def score_of(result: Any) -> Any:
    """What stands for the reward in a function's result: its entry "score", or else all of it."""
    return result["score"] if _has_score(result) else result


def numbers_of(result: Any) -> dict[str, float]:
    """The finite numbers in a function's result, by name. A bare number is named "score"."""
    entries = result if _has_score(result) else {"score": result}
    return {name: x for name, value in entries.items() if (x := finite(value)) is not None}


def _has_score(value: object) -> bool:
    return isinstance(value, Mapping) and "score" in value


def finite(value: Any) -> float | None:
    """`value` as a number that is small enough to learn from, if it is one."""
    try:
        return float(value) if not isinstance(value, str) and abs(float(value)) < 1e30 else None
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None


def _resolve(source: str, device: torch.device | str) -> Callable[..., Any]:
    """The function for a `reward` component's name, for `file.py:function`, or for a model."""
    if source.endswith(".py"):
        raise UsageError(f"the reward {source!r} must name a function, as in '{source}:score'")
    if ":" in source:
        return rl_core.load("reward", source)
    plugins = rl_core.list_plugins()
    names = {x.name for x in plugins} | {x.name for each in plugins for x in each.components}
    if source.partition("/")[0] not in names and ("/" in source or rl_core.find_file(source)):
        return Classifier(source, device=device)
    return rl_core.make("reward", source)
