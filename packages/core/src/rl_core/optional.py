"""The optional members of each protocol, with what holds for a part that lacks them.

To offer one, define it on your own class; do not subclass these. To read one from another part,
wrap that part: `optional.Env(env).autoreset` is the env's own value, or else the default below.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from rl_core._errors import UsageError, did_you_mean

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from tensordict import NestedKey, TensorDictBase
    from torch import Tensor

    from rl_core import _protocols as protocols
    from rl_core._specs import Composite

    _Arrays = dict[str, NDArray[Any]]

_Part = TypeVar("_Part")
__all__ = [
    "Buffer",
    "Collector",
    "Env",
    "Estimator",
    "Learner",
    "Loss",
    "Module",
    "Optimizer",
    "Part",
]


class _Member:
    """The wrapped part's own attribute, or else a default. Dynamo can follow a descriptor."""

    def __init__(self, name: str, default: Any) -> None:
        self._name, self._default = name, default
        self._is_method = inspect.isfunction(default)

    def __get__(self, wrapper: Any, owner: type) -> Any:
        if wrapper is None:
            return self._default
        default = functools.partial(self._default, wrapper) if self._is_method else self._default
        return getattr(wrapper._part, self._name, default)


def _forwarding(kind: type[_Part]) -> type[_Part]:
    for name, default in [x for x in vars(kind).items() if not x[0].startswith("_")]:
        setattr(kind, name, _Member(name, default))
    return kind


@_forwarding
class Part:
    """What any component may have."""

    def __init__(self, part: object) -> None:
        self._part = part

    def __init_subclass__(cls) -> None:
        _forwarding(cls)

    provides: Sequence[str] = ()
    """The names of its attributes that other components may ask for. Set it on the class."""
    recipe_defaults: Mapping[str, Mapping[str, Any]] = MappingProxyType({})
    """Other tables' defaults in a recipe that uses it, by table. Set it on the class."""
    recipe_fallbacks: Mapping[str, Mapping[str, Any]] = MappingProxyType({})
    """Other tables' defaults that give way to any other part's, as an env's module does to that
    of a loss which needs its own."""
    traceable: bool | Callable[[Mapping[str, Any]], bool] = True
    """False if it makes no small graph of fixed shapes, so that `compile = "auto"` means false. A
    loss or an `actor_network` that says so is never compiled. Set it on the class. For "auto", it
    may also be a static method of the part's options."""
    load_state_dict: Callable[..., object] | None = None
    """Takes up what `state_dict` gave. A part that has both is checkpointed."""

    @staticmethod
    def tuned_defaults(spaces: Collection[str], recipe: Mapping[str, Any]) -> Mapping[str, Any]:
        """A new run's defaults, by table. `recipe_defaults` go before them.

        The loss is asked in an env of one agent, and the module in one with teams. `spaces` has
        "discrete" or "continuous" or both for the actions, and "rescaled" if a range is far from
        [-1, 1]. For one agent it also has "scalar" if the action is one continuous value, and
        "vector", "image" or "other" for the observation; and otherwise "teams". `recipe` is as it
        was given. Each table's `name` is the component or class that they are for, and they hold
        for its subclasses too.
        """
        return {}

    def state_dict(self) -> dict[str, Any]:
        """All that changes in training. An env or collector that cannot be saved gives `{}`.

        A large state can come in pieces: dicts inside it that have a text under `"__piece__"`.
        That name must stand for those very contents, in any process, as a fresh UUID does. A run's
        checkpoints then share each piece, and write it only once.
        """
        return {}

    def warm_start_state(self) -> Mapping[str, Tensor]:
        """What it has learnt along with the module's weights, besides its networks and parameters.
        A run that starts from those weights has these filled in too."""
        return {}

    def close(self) -> None:
        """Release whatever it holds."""


class Env(Part):
    """What an env may have."""

    autoreset: bool = False
    """Whether it restarts its own rows. It then gets no partial reset, and its `step` writes a
    `mask` that is false for the filler step that follows an ending."""
    pure: bool = False
    """Whether `step` and `reset` are torch operations alone, which never look at a tensor's values,
    and a partial reset of no row changes nothing. Acting and stepping then compile together."""
    exclusive: bool = False
    """Whether only one instance may be alive. Evaluation during training then plays in the env of
    training, and workers are refused. Set it on the class."""
    render: Callable[[], NDArray[Any] | None] | None = None
    """Gives an RGB image of the first row."""
    render_fps: float = 30
    evaluate: Callable[..., Mapping[str, float] | None] | None = None
    """Evaluates a module in its own way, or gives None to be stepped as usual. It is called as
    `evaluate(module, episodes=, samples=, max_steps=)`; the first two are None unless asked for."""
    passes: float | None = None
    """If it goes through data, how many passes over that it has made."""
    array_step: Callable[[NDArray[Any]], _Arrays] | None = None
    """For speed, `step` on NumPy arrays, in an env with no nested observation or action. It takes
    the action, and returns a dict of `mask` (if any) and the entries of `next`, by key."""
    info_keys: Sequence[str] = ()
    """The numbers that `step` writes under `next.info`, or each team's `info`. They are float32 in
    the reward's shape, and NaN where there is none. They are logged."""
    raw_observation_spec: Composite | None = None
    """If it applies transforms, the spec of what those are given."""
    group_map: Mapping[str, Sequence[str]] = MappingProxyType({})
    """The names of each team's agents, in the order of its agent axis."""
    sides: Mapping[str, Sequence[str]] = MappingProxyType({})
    """The agents of each side, who win together; or nothing, if that is not known. It needs a
    `group_map`. Each agent's reward should be its side's."""

    def set_attr(self, name: str, value: object) -> None:
        """Set an attribute that each simulator has. An env that holds others passes it on."""
        self._require(name)
        try:
            setattr(self._part, name, value)
        except AttributeError as error:
            raise UsageError(f"cannot set {name!r} of the env: {error}") from error

    def env_method(self, name: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Call a method of each simulator, and return their results, in the same way."""
        self._require(name)
        if not callable(method := getattr(self._part, name)):
            raise UsageError(f"{name!r} of the env {type(self._part).__name__} is not a method")
        return [method(*args, **kwargs)]

    def score_goals(self, steps: TensorDictBase) -> TensorDictBase:
        """For hindsight replay: what some steps would have given, had they had other goals.

        `steps` is their `next`, with one batch axis of any length: the `observation`, which has
        `achieved_goal` and `desired_goal`, and any `info`. The result has their `reward`, and
        `terminated` if the goal decides that. An env that holds others asks the first.
        """
        raise UsageError(
            f"the env {type(self._part).__name__} has no score_goals method, which hindsight "
            "replay needs"
        )

    def _require(self, name: str) -> None:
        """What a wrapper only forwards with `__getattr__` could not be set through it."""
        if inspect.getattr_static(self._part, name, self) is self:
            hint = did_you_mean(name, (x for x in dir(self._part) if not x.startswith("_")))
            raise UsageError(f"the env {type(self._part).__name__} has no {name!r}. {hint}")


class Module(Part):
    """What a module or a policy may have."""

    minibatch_unit: Literal["step", "sequence", "group"] = "step"
    """What a minibatch must keep whole: nothing, each row, or the rows with one `group_id`."""
    scores_only_acted: bool = False
    """Whether `get_dist` spends nothing on a step whose `acted` is false. A loss then trains no
    critic there, and also clears `acted` for the steps that cannot affect its gradient."""
    changeable_options: Sequence[str] = ()
    """The options that a resumed run may change, since the weights mean the same with any value.
    Set it on the class."""
    export: Callable[[Path], None] | None = None
    """Writes the module in a form of its own, which then replaces a `torch.export` program."""
    update_statistics: Callable[[TensorDictBase], None] | None = None
    """Hears each batch between its update and the next collection, so that a normaliser is the
    same when acting and when learning. A part of a module or of a loss may have it too."""

    restart: Callable[[Collection[str]], None] | None = None
    """Called once it has another run's weights, with the options that this run's recipe sets. A
    schedule that one of those begins should then start anew."""
    critic_network: Any = None
    value_network: Any = None
    qvalue_network: Any = None
    """A loaded policy's `value` asks the first of these three that it has. Each is a module that
    writes `state_value`, `action_value` or `state_action_value`, or a dict of them by team."""

    value_scale: Tensor | None = None
    """For a critic: the unit in which a loss is to measure its errors."""
    update_value_statistics: Callable[[Tensor], None] | None = None
    """A critic with a `value_scale` is given each batch's real value targets before the updates."""

    def array_policy(self) -> Callable[[NDArray[Any]], _Arrays] | None:
        """For speed, a function from a NumPy observation to a dict of the sampled `action` and the
        distribution's parameters. It need only hold until the weights next change."""
        return None


class Loss(Part):
    """What a loss may have."""

    in_keys: Sequence[NestedKey] | None = None
    """Every entry that it may read. Learners then gather and store no others."""
    minibatch_unit: Literal["step", "sequence", "group"] = "step"
    """What a minibatch must keep whole. Its `actor_network` may ask for more."""
    actor_network: protocols.Module | None = None
    reduction: str = "mean"
    """How `loss_*` is reduced over the steps. Only means can be split into micro-batches."""
    one_update: bool = False
    """Whether a second update on a batch would be wrong. The learner then refuses to take one."""
    gamma: float | None = None
    """The discount of its targets, which n-step returns need."""
    min_group_size: int = 1
    """How many episodes of each group it needs, to compare them."""
    kl_to_ref_coeff: float | None = None
    """If set, it reads `ref_log_prob`, which a collector that has a reference policy adds."""
    learns_whole_side: bool = False
    """Whether it trains all the teams that share a side, and so is built only for the first of
    them. It must have the parameter `side`. Set it on the class."""
    reads_raw_observation: bool = False
    """Whether a recipe's transforms must also keep the observation as it was before them, under
    `raw_observation`. Set it on the class."""

    def before_batch(self, batch: TensorDictBase) -> None:
        """An on-policy learner calls this with each batch, once that has its advantages."""

    def after_step(self) -> None:
        """Called after each optimiser step, to move target networks."""

    def after_batch(self, metrics: Mapping[str, float]) -> None:
        """Called after each batch's updates, with their mean metrics over all ranks."""


class Estimator(Part):
    """What an estimator may have."""

    gamma: float = 1.0
    """Its discount, which a running reward scale follows."""

    value_network: protocols.Module | None = None
    """Its critic. An on-policy learner fits that to `value_target`, if the loss does not."""


class Collector(Part):
    """What a collector may have."""

    metrics: Mapping[str, float] = MappingProxyType({})
    """Logged with its latest batch, as the mean over the ranks. It is read after the update."""
    notices: Sequence[str] = ()
    """Lines to show with the progress, before its first batch."""
    examples: Sequence[Mapping[str, str | float]] = ()
    """A few episodes of its latest batch, as text and numbers by name, for the run's
    `samples.jsonl` and its report."""
    env: protocols.Env | None = None
    """The env that it steps, which a trainer takes from a collector that was built by hand."""
    module: protocols.Module | None = None
    """The policy that it runs, which a trainer takes in the same way."""
    set_attr: Callable[[str, Any], None] | None = None
    """An env's `set_attr`, for the envs that it makes for itself."""
    env_method: Callable[..., list[Any]] | None = None
    """An env's `env_method`, for those envs too."""
    reset: Callable[[], None] | None = None
    """Starts new episodes with the next batch, as after an evaluation in an `exclusive` env."""

    def set_seed(self, seed: int) -> None:
        """Seed the envs that it makes for itself."""


class Learner(Part):
    """What a learner may have. A trainer checkpoints these with a learner built by hand."""

    loss: protocols.Loss | Mapping[str, protocols.Loss] | None = None
    estimator: protocols.Estimator | Mapping[str, protocols.Estimator] | None = None
    buffer: object | None = None

    @staticmethod
    def planned_updates(recipe: Mapping[str, Any]) -> float:
        """About how many updates it will take, given the recipe with its defaults filled in.
        `compile = "auto"` goes by this."""
        return 0


class Optimizer(Part):
    """What an optimiser may have."""

    learning_rate: float | None = None
    """Its rate before any schedule, which a learner may change."""
    queue_step: Callable[..., Callable[[], Mapping[str, float]]] | None = None
    """`step` without a wait for the device. It returns a function that gives the step's metrics,
    or raises its `NonFiniteError`; until then, no later step is taken. Set it on the class."""

    follow: Callable[[protocols.Loss, Any], bool] | None = None
    """Takes up the weights of a loss that were thawed or added since the last call, and says if
    there were any. `UpdateStep` calls `follow(loss, param_groups)` at once, and for each batch."""

    def before_update(self) -> None:
        """`UpdateStep` calls this first, to drop gradients that `backward` did not add."""


class Buffer(Part):
    """What a replay buffer may have."""

    in_keys: Sequence[NestedKey] = ()
    """The entries that it reads itself, which a learner stores beside those of the loss."""
    storage: object | None = None
    sampler: object | None = None
    """A trainer checkpoints these two with a buffer built by hand."""
