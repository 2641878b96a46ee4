"""Collecting the next batches while the learner updates."""

import collections
import copy
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from torch import Tensor

from rl_envs_llm._calling import Worker
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._model.sampling import Settings
from rl_envs_llm._turns.sampler import Sampler

_T = TypeVar("_T")
_GRACE = 20.0  # the seconds for which closing waits for the thread


class Overlap(Generic[_T]):
    """Collects in a thread, with a copy of the trained weights that is renewed for each batch.

    Args:
        module: The policy that learns.
        sampler: The one that `collect` uses, which is given that copy as its model.
        collect: Collects a batch with the sampler.
        ahead: How many batches to collect beyond the one that is being learnt from.
    """

    def __init__(
        self, module: CausalLM, sampler: Sampler, collect: Callable[[], _T], ahead: int
    ) -> None:
        module.decoder()  # which probes the model, here and not in the thread
        shared: list[Any] = [
            module.tokenizer,
            *(x for x in module.parameters() if not x.requires_grad),
        ]
        sampler.model = copy.deepcopy(module, {id(x): x for x in shared})
        self._module, self._sampler, self._collect, self._ahead = module, sampler, collect, ahead
        self._worker, self._busy = Worker(), threading.Lock()
        self._coming, self._taken = collections.deque[Future[Any]](), 0
        self._newest: tuple[int, Settings, dict[str, Tensor]]

    def take(self) -> tuple[_T, int]:
        """The next batch, and how many have been learnt from since its weights were the newest."""
        named = self._module.named_parameters()
        weights = {name: x.detach().clone() for name, x in named if x.requires_grad}
        self._newest = (self._taken, self._module.settings, weights)
        while len(self._coming) <= self._ahead:
            self._coming.append(self._worker.submit(self._collect_with_newest))
        if isinstance(result := self._coming.popleft().result(), Exception):
            raise result
        self._taken += 1
        return result[0], self._taken - 1 - result[1]

    def close(self) -> None:
        """Give up the batches that are under way."""
        for future in self._coming:
            future.cancel()
        self._worker.close()
        self._sampler.interrupt()
        if self._busy.acquire(timeout=_GRACE):
            self._busy.release()

    def _collect_with_newest(self) -> tuple[_T, int]:
        with self._busy:
            (version, settings, weights), model = self._newest, self._sampler.model
            model.temperature, model.top_k, model.top_p = settings
            for name, weight in weights.items():
                model.get_parameter(name).copy_(weight)
            return self._collect(), version
