"""On-policy losses on 8 observations and 4 tanh-normal actions, with the same weights and data."""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

import rl_objectives
import rl_train
from rl_bench._harness.side import Rows, Side
from rl_bench._rows.work import same_work, steps_taken
from rl_core import Bounded, Composite, Unbounded, UpdateStep
from rl_core.nn import ActorCritic

_LOSSES = {"ppo": "ClipPPOLoss", "a2c": "A2CLoss", "reinforce": "ReinforceLoss"}
EAGER_TARGET, UPDATE_TARGET = 1.1, 3
_UPDATES = 16  # in a call
# name: shared layers, hidden layers, batch size
_NETS: dict[str, tuple[list[int], list[int], list[int]]] = {
    "64x64": ([], [64, 64], [64]),
    "TorchRL's actor": ([], [], [64]),
    "shared trunk": ([128] * 3, [128] * 2, [128, 10]),
}


def rows(device: str = "cpu") -> Rows:
    row = functools.partial(_row, device)
    eager = {f"{x}, {nets}": functools.partial(row, x, nets) for x in _LOSSES for nets in _NETS}
    return eager | compiled_rows(_LOSSES, lambda loss, *form: row(loss, "64x64", *form))


def compiled_rows(losses: Iterable[str], row: Callable[[str, str, bool], dict[str, Any]]) -> Rows:
    """The loss alone under `torch.compile`, and a whole update as a learner takes it."""
    updates: Rows = {
        f"{x}, compiled update": functools.partial(row, x, "update", True) for x in losses
    }
    return updates | {
        f"{loss}, compiled, {mode}{'' if backward else ', forward only'}": functools.partial(
            row, loss, mode, backward
        )
        for loss in losses
        for mode in ("default", "reduce-overhead")
        for backward in (True, False)
    }


def timed(loss: nn.Module, data: TensorDictBase, mode: str | None, backward: bool) -> Side:
    """A loss's call, on the data's device."""
    loss.to(data["action"].device)
    forward = torch.compile(loss, mode=mode) if mode else loss
    parameters = list(loss.parameters())

    def run() -> TensorDictBase:
        out = forward(data.copy())
        if backward:
            _total(out).backward()
            for parameter in parameters:
                parameter.grad = None
        return out

    return run


def update_row(
    loss: Any, make_theirs: Callable[[], dict[str, Any]], data: TensorDictBase
) -> dict[str, Any]:
    """Loss, gradients, clipping, Adam and target networks. TorchRL's loss is eager or compiled."""
    device, rate = data["action"].device, 1e-5  # so low that the losses stay where they are
    step = UpdateStep(loss.to(device), rl_train.Adam(loss.parameters(), rate), compile=True)
    indices = [torch.arange(len(data))] * _UPDATES

    def ours() -> float:
        step.descend(data, indices)
        assert step.compiles
        return step.end_batch()["updates"]

    def updating(loss: Any, forward: Any) -> Side:
        from torchrl.objectives import SoftUpdate

        parameters = list(loss.to(device).parameters())
        optimizer = torch.optim.Adam(parameters, rate, fused=True)
        has_targets = any(name.startswith("target_") for name, _ in loss.named_children())
        targets = SoftUpdate(loss, tau=0.005) if has_targets else None

        def theirs() -> float:
            before = steps_taken(optimizer)
            for _ in range(_UPDATES):
                _total(forward(data.copy())).backward()
                nn.utils.clip_grad_norm_(parameters, 0.5, foreach=True)
                optimizer.step()
                optimizer.zero_grad()
                if targets is not None:
                    targets.step()
            return steps_taken(optimizer) - before

        return theirs

    def peer() -> dict[str, Side]:
        sides = {label: updating(x, x) for label, x in make_theirs().items()}
        first = next(iter(make_theirs().values()))
        return sides | {"TorchRL, compiled": updating(first, torch.compile(first))}

    counted = {"check": same_work, "work": float, "unit": "update"}
    return {"ours": ours, "peer": peer, "target": UPDATE_TARGET} | counted


def _total(out: TensorDictBase) -> Tensor:
    """CQL's `loss_actor_bc` is only a metric in TorchRL."""
    entries: Any = out.items()
    terms = [x for key, x in entries if key[:4] == "loss" and key != "loss_actor_bc"]
    return sum(terms[1:], terms[0])


def _row(
    device: str, kind: str, nets: str, mode: str | None = None, backward: bool = True
) -> dict[str, Any]:
    shared, hidden, batch = _NETS[nets]
    torch.manual_seed(0)
    module = ActorCritic(
        Composite(observation=Unbounded(8)),
        Bounded(-1, 1, 4),
        shared=shared,
        hidden=hidden,
        distribution="tanh-normal",
    )
    with torch.no_grad():
        data = module(TensorDict(observation=torch.randn(*batch, 8), batch_size=batch))
    data.update({key: torch.randn(*batch, 1) for key in ("advantage", "value_target")})
    networks = (module.actor_network, module.critic_network)
    if nets == "TorchRL's actor":
        networks = _torchrl_networks(module)
    if mode:
        torch.compiler.reset()

    data = data.to(device).clear_device_()
    side = functools.partial(timed, data=data, mode=mode, backward=backward)

    def make_theirs() -> dict[str, Any]:
        import torchrl.objectives

        make = functools.partial(getattr(torchrl.objectives, _LOSSES[kind]), loss_critic_type="l2")
        forms = {"TorchRL": True, "TorchRL, not functional": False}
        return {key: make(*_torchrl_networks(module), functional=x) for key, x in forms.items()}

    def peer() -> dict[str, Side]:
        return {label: side(loss) for label, loss in make_theirs().items()}

    def check(ours: TensorDictBase, theirs: TensorDictBase) -> None:
        for key, other in (("loss_objective", "loss_actor"), ("loss_critic", "loss_value")):
            expected = theirs[key if key in theirs else other]
            torch.testing.assert_close(ours[key], expected, atol=1e-4, rtol=1e-4)

    loss = getattr(rl_objectives, _LOSSES[kind])(*networks)
    if mode == "update":
        return update_row(loss, make_theirs, data)
    return {"ours": side(loss), "peer": peer, "check": check, "target": 1 if mode else EAGER_TARGET}


class LocScale(nn.Module):
    def __init__(self, network: nn.Module, log_std: nn.Parameter) -> None:
        super().__init__()
        self.network, self.log_std = network, log_std

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        loc = self.network(x)
        return loc, self.log_std.exp().expand_as(loc)


def _torchrl_networks(module: Any) -> tuple[Any, Any]:
    """A copy of our actor-critic, built from TorchRL's parts."""
    from torchrl.modules import ActorValueOperator, ProbabilisticActor, TanhNormal, ValueOperator

    def plain(network: nn.Sequential) -> nn.Module:
        layers = (nn.Tanh() if isinstance(x, nn.Tanh) else copy.deepcopy(x) for x in network)
        return nn.Sequential(*layers)

    ours = module.actor_network
    key = "observation" if ours.value_head is None else "hidden"
    policy = LocScale(plain(ours.network), copy.deepcopy(ours.head.part.log_std))
    actor = ProbabilisticActor(
        TensorDictModule(policy, [key], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        return_log_prob=True,
    )
    critic = ValueOperator(plain(module.critic_network.network), [key])
    if ours.value_head is None:
        return actor, critic
    trunk = TensorDictModule(plain(ours.encoder[1]), ["observation"], ["hidden"])
    both = ActorValueOperator(trunk, actor, critic)
    return both.get_policy_operator(), both.get_value_operator()
