"""The parts that plugins supply. All are structural, so a part need not subclass its protocol.

These are the members that a part must have. `rl_core.optional` declares those that it may have.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, SupportsFloat, runtime_checkable

if TYPE_CHECKING:
    import torch
    from tensordict import NestedKey, TensorDictBase

    from rl_core._specs import Composite, Spec


@runtime_checkable
class Env(Protocol):
    """A batch of environments. Subclass it to inherit `groups`, `set_seed` and `close`.

    Specs include the batch axes. A `Composite` spec describes entries from the root of the
    TensorDict; any other `action_spec` describes the entry `action`. Each call returns new
    tensors, which the caller may keep.
    """

    observation_spec: Composite
    action_spec: Spec
    batch_size: torch.Size
    groups: Sequence[str | tuple[()]] = ((),)
    """The teams' names. The one group of a single-agent env is `()`, the root."""

    def reset(self, td: TensorDictBase | None = None) -> TensorDictBase:
        """Restart the rows marked in `td["_reset"]`, or all, and return every row's observation."""
        ...

    def step(self, td: TensorDictBase) -> TensorDictBase:
        """Take `action` and return `td` with `next` filled.

        `next` holds `reward`, `terminated`, `truncated`, `done`, and the observation with all
        else that the following step needs. At an episode's end it is the true last observation.
        """
        ...

    def set_seed(self, seed: int) -> None:
        """Make all that follows the next full reset repeatable."""
        return

    def close(self) -> None:
        """Release whatever the env holds."""
        return


@runtime_checkable
class Module(Protocol):
    """Reads `in_keys` of a TensorDict, writes `out_keys` and returns it."""

    @property
    def in_keys(self) -> Sequence[NestedKey]: ...

    @property
    def out_keys(self) -> Sequence[NestedKey]: ...

    def __call__(self, td: TensorDictBase, /) -> TensorDictBase: ...


@runtime_checkable
class Policy(Module, Protocol):
    """A module that writes `action`, `action_log_prob` and its distribution's parameters.

    What it writes under `next`, such as a recurrent state, comes back in the following input.
    """

    def get_dist(self, td: TensorDictBase, /) -> Any:
        """The distribution under the present weights. A shared trunk may write `state_value`."""
        ...

    def build_dist_from_params(self, td: TensorDictBase, /) -> Any:
        """The distribution that acted, from the parameters stored in `td`.

        A policy that has too many to store, as a language model has, raises `UsageError`.
        """
        ...


@runtime_checkable
class Loss(Protocol):
    """Turns a minibatch into a TensorDict, and leaves the minibatch as it was.

    The `loss_*` entries are summed and minimised. `count` is how many units they average over, or
    in a weighted mean the sum of the weights. Other scalars are detached metrics.
    """

    def __call__(self, td: TensorDictBase, /) -> TensorDictBase: ...

    def parameters(self) -> Iterator[torch.nn.Parameter]: ...


class Estimator(Protocol):
    """Adds `advantage` and `value_target` to a batch and returns it."""

    def __call__(self, batch: TensorDictBase, /) -> TensorDictBase: ...


class Collector(Protocol):
    """Yields batches of shape `[envs, time]`. Each is valid until the next is asked for."""

    def __iter__(self) -> Iterator[TensorDictBase]: ...


class Learner(Protocol):
    """Improves the module on a batch."""

    def update(self, batch: TensorDictBase, progress: float = 0.0) -> Mapping[str, float]:
        """Return metrics. `progress` is the share of the run that is over before this batch."""
        ...


class Optimizer(Protocol):
    """Turns losses into weight updates, with clipping, a schedule and a non-finite guard."""

    def backward(self, losses: TensorDictBase) -> None:
        """Add the gradient of a loss's output, weighted by its `count`."""
        ...

    def step(self, progress: float = 0.0) -> Mapping[str, float]:
        """Apply the weighted mean of the added gradients, clear them and return metrics.

        If a loss or a gradient is not finite, change nothing and raise `NonFiniteError`.
        """
        ...

    def zero_grad(self) -> None:
        """Drop the added gradients."""
        ...


class Run(Protocol):
    """A training run, as hooks see it."""

    directory: Path
    recipe: Mapping[str, Any]
    """The recipe with every default filled in."""
    components: Mapping[str, Any]
    """What was built from the recipe, by table."""
    frames: int
    """How many have been collected so far."""
    metrics: Mapping[str, float]
    """The latest value of each metric."""
    failed: bool
    """Whether an error has ended it."""

    def stop(self) -> None:
        """End the run normally after this batch. It is checkpointed, and can be resumed."""
        ...

    def log(self, name: str, value: SupportsFloat) -> None:
        """Add a number to this batch's row of metrics; before the first batch, to its row."""
        ...

    def set_env_attr(self, name: str, value: object) -> None:
        """Set an attribute of every training env. A resumed run sets it again."""
        ...

    def env_method(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of every training env, and return the results of this rank's."""
        ...
