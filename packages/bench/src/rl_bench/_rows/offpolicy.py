"""Off-policy losses on 8 observations and 4 actions: two layers of 128, batch 128, same weights."""

import functools
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

import rl_offpolicy
from rl_bench._harness.side import Rows, Side
from rl_bench._rows.losses import EAGER_TARGET, compiled_rows, timed, update_row
from rl_core import Bounded, Categorical, Composite, Unbounded

LOSSES = ("dqn", "ddpg", "td3", "sac", "redq", "cql", "iql")
_CRITICS = {"ddpg": 1, "redq": 10}


def rows(device: str = "cpu") -> Rows:
    row = functools.partial(_row, device)
    return {kind: functools.partial(row, kind) for kind in LOSSES} | compiled_rows(LOSSES, row)


def _row(device: str, kind: str, mode: str | None = None, backward: bool = True) -> dict[str, Any]:
    """Where neither side takes an optimiser step, TD3 computes its actor's loss in every call."""
    torch.manual_seed(0)
    module, data = example(kind, width=128, rows=128)
    if mode:
        torch.compiler.reset()

    data = data.to(device).clear_device_()
    side = functools.partial(timed, data=data, mode=mode, backward=backward)

    def make_theirs() -> dict[str, Any]:
        forms: dict[str, Any] = {"TorchRL": {}}
        if kind not in ("dqn", "ddpg") and mode in (None, "update"):
            forms["TorchRL, no vmap"] = {"deactivate_vmap": True}
        return {label: torchrl_loss(kind, module, **x) for label, x in forms.items()}

    def peer() -> dict[str, Side]:
        return {label: side(loss) for label, loss in make_theirs().items()}

    def check(ours: TensorDictBase, theirs: TensorDictBase) -> None:
        key = "loss_value" if kind == "ddpg" else "loss_qvalue"
        exact = kind in ("dqn", "ddpg", "iql")  # the others draw noise, each side its own
        expected = theirs["loss" if kind == "dqn" else key]
        torch.testing.assert_close(ours[key], expected, atol=1e-4, rtol=1e-4 if exact else 0.2)

    if mode == "update":  # with TD3's actor in every step, as TorchRL's loss has it
        loss = our_loss(kind, module, **({"policy_delay": 1} if kind == "td3" else {}))
        return update_row(loss, make_theirs, data)
    ours = side(our_loss(kind, module))
    return {"ours": ours, "peer": peer, "check": check, "target": 1 if mode else EAGER_TARGET}


def example(kind: str, *, width: int, rows: int) -> tuple[Any, TensorDict]:
    """A module for this loss, and random transitions."""
    observations = Composite(observation=Unbounded(8))
    actions = Categorical(4) if kind == "dqn" else Bounded(-1, 1, 4)
    options: dict[str, Any] = {"hidden": [width, width]}
    make: Any = rl_offpolicy.QValuePolicy
    if kind != "dqn":
        options["num_qvalue_nets"] = _CRITICS.get(kind, 2)
        make = rl_offpolicy.DeterministicActorCritic
        if kind not in ("ddpg", "td3"):
            make, options["state_value"] = rl_offpolicy.StochasticActorCritic, kind == "iql"
    terminated, truncated = torch.rand(2, rows, 1) < 0.2
    flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
    following = observations.rand(rows).update({"reward": torch.randn(rows, 1), **flags})
    data = observations.rand(rows).set("action", actions.rand(rows)).set("next", following)
    return make(observations, actions, **options), data


def our_loss(kind: str, module: Any, **options: Any) -> Any:
    names = {"dqn": ["value"], "iql": ["actor", "qvalue", "value"]}.get(kind, ["actor", "qvalue"])
    return _loss(rl_offpolicy, kind, [getattr(module, f"{x}_network") for x in names], options)


def torchrl_loss(kind: str, module: Any, **options: Any) -> Any:
    import torchrl.objectives

    options = {"loss_function": "l2", **options}  # our defaults, where they differ from its own
    if kind == "iql":
        options = {"expectile": 0.7, "temperature": 3.0, **options}
    elif kind == "dqn":
        options["action_space"] = "categorical"
    elif kind == "redq":
        options["num_qvalue_nets"] = module.qvalue_network.size
    loss = _loss(torchrl.objectives, kind, torchrl_networks(kind, module), options)
    torchrl.objectives.SoftUpdate(loss, tau=0.005)  # or it warns at every call
    return loss


def _loss(package: Any, kind: str, networks: list[Any], options: dict[str, Any]) -> Any:
    if kind in ("td3", "cql"):
        spec = Bounded
        if package is not rl_offpolicy:
            from torchrl.data import Bounded as spec  # type: ignore[no-redef]
        options["action_spec"] = spec(-1, 1, (4,))
    return getattr(package, f"{kind.upper()}Loss")(*networks, **options)


class Joined(nn.Sequential):
    def forward(self, *inputs: Tensor) -> Tensor:
        return super().forward(torch.cat(inputs, -1))


class LocScale(nn.Module):
    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        loc, log_scale = x.chunk(2, -1)
        return loc, log_scale.clamp(-10, 2).exp()


def torchrl_networks(kind: str, module: Any) -> list[Any]:
    """Copies of the module's networks, built from TorchRL's parts, as its loss takes them."""
    from torchrl import data, modules

    def plain(head: Any, *after: nn.Module, member: int = 0) -> nn.Sequential:
        layers: list[nn.Module] = []
        for ours in head.network.parameters():
            values = ours.detach()[member] if head.network.size else ours.detach()
            if len(layers) % 2:
                layers[-1].bias.data.copy_(values.flatten())  # type: ignore[operator]
                layers.append(nn.ReLU())
            else:
                layers.append(linear := nn.Linear(*values.shape))
                linear.weight.data.copy_(values.t())
        return nn.Sequential(*layers[:-1], *after)

    if kind == "dqn":
        return [modules.QValueActor(plain(module.value_network), spec=data.Categorical(4))]
    critics = [
        modules.ValueOperator(Joined(*plain(ensemble, member=n)), ["observation", "action"])
        for ensemble in [module.qvalue_network]
        for n in range(ensemble.size)
    ]
    if kind in ("ddpg", "td3"):
        actor = modules.Actor(plain(module.actor_network, nn.Tanh()))
        return [actor, critics[0] if kind == "ddpg" else critics]
    actor = modules.ProbabilisticActor(
        TensorDictModule(
            plain(module.actor_network, LocScale()), ["observation"], ["loc", "scale"]
        ),
        in_keys=["loc", "scale"],
        spec=data.Bounded(-1, 1, (4,)),
        distribution_class=modules.TanhNormal,
    )
    if kind == "iql":
        return [actor, critics, modules.ValueOperator(plain(module.value_network), ["observation"])]
    return [actor, critics]
