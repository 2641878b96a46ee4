"""The checks of a loss."""

from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type

from rl_core import optional
from rl_core._protocols import Loss, Module
from rl_core._specs import Composite
from rl_core.batch import team_view
from rl_core.testing._common import describe, differing, require, seeded, tensors


@torch.no_grad()
def example_batch(
    module: Module, observation_spec: Composite, *, team: str | None = None
) -> TensorDictBase:
    """A random batch of 6 rows by 4 steps in the standard layout, with `module`'s own actions.

    With a `team`, it is that team's view.
    """
    with seeded(), set_interaction_type(InteractionType.RANDOM):
        spec = observation_spec.unbatched(len(observation_spec.shape))
        batch = module(spec.rand((6, 4))).clone()
        steps = batch[team].shape if team else batch.shape
        terminated, truncated = torch.rand(2, *steps, 1) < 0.2
        flags = {"terminated": terminated, "truncated": truncated, "done": terminated | truncated}
        batch["next"] = spec.rand((6, 4))
        for name, agents in batch["next"].items() if team else ():
            if name != team and agents.ndim > batch.ndim and isinstance(agents, TensorDictBase):
                ended = terminated[:, :, :1].expand(*agents.shape, 1)
                agents.update({"reward": torch.randn(ended.shape), "terminated": ended})
        if team:
            batch = team_view(batch, team, [team])
        batch["next"].update({"reward": torch.randn(*steps, 1), **flags})
        batch.update(
            {x: torch.randn(*steps, 1) for x in ("state_value", "advantage", "value_target")}
        )
        if "action_log_prob" in batch:
            batch["ref_log_prob"] = batch["action_log_prob"] + torch.randn(steps) / 10
            batch["action_log_prob"] += torch.randn(steps) / 5  # as if the weights had moved
        return batch.set("group_id", (torch.arange(6) // 3).unsqueeze(1).repeat(1, 4))


def check_loss(loss: Loss, batch: TensorDictBase) -> None:
    """Call `loss` on a batch of real steps, such as `example_batch`'s, and check the protocol.

    It finds a loss that changes its input, reads entries that its `in_keys` leave out, gives no
    gradient, leaves a metric attached to the graph, miscounts, or ignores `mask`.
    """
    require(hasattr(loss, "parameters"), "the loss has no parameters()", "make it an nn.Module")
    masks = [("others", team, "mask") for team in batch.get("others", {}).keys()]  # noqa: SIM118
    batch = batch.exclude("mask", *masks).detach()
    given = batch.clone()
    out, grads = _run(loss, given)
    key = differing(batch, given)
    require(key is None, f"the loss changed or added {key} in its input", "work on td.copy()")
    require(
        any(grad.any() for grad in grads),
        "the loss gives no gradient to its parameters",
        "keep the networks as attributes, run them in the loss, and do not detach their outputs",
    )
    require(
        _finite(out, grads), "the loss or its gradient is not finite", "look for a log or 0 / 0"
    )
    for name, value in out.items():
        require(
            name.startswith("loss_") or not value.requires_grad,
            f"{name!r} has a gradient, but only loss_* entries are minimised",
            "detach it if it is a metric, or rename it if it is a loss",
        )
    if (in_keys := optional.Loss(loss).in_keys) is not None:
        try:
            fault = differing(out, _run(loss, batch.select(*in_keys, strict=False))[0], 1e-5)
        except (KeyError, ValueError) as error:
            fault = str(error)
        require(
            fault is None,
            f"given only its in_keys, the loss fails or answers otherwise: {fault}",
            "add every entry that it reads to in_keys",
        )
    _check_mask(loss, batch, out)


def _run(loss: Loss, batch: TensorDictBase) -> tuple[Any, tuple[torch.Tensor, ...]]:
    with seeded():
        out = loss(batch)
    require(isinstance(out, TensorDictBase), "the loss returned no TensorDict", "return one")
    terms = {key: value for key, value in out.items() if key.startswith("loss_")}
    require(terms, "the loss returned no loss_* entry", "name what is minimised loss_something")
    for key, value in terms.items():
        require(value.ndim == 0, f"{key!r} is {describe(value)}", "average it over the real steps")
    require("count" in out, "the loss returned no 'count'", "add how many steps it averages over")
    total: Any = sum(terms.values())
    parameters = [parameter for parameter in loss.parameters() if parameter.requires_grad]
    if not (total.requires_grad and parameters):
        return out, ()
    return out, torch.autograd.grad(total, parameters, materialize_grads=True)


def _finite(out: TensorDictBase, grads: tuple[torch.Tensor, ...]) -> bool:
    return all(x.isfinite().all() for x in [*tensors(out).values(), *grads])


def _check_mask(loss: Loss, batch: TensorDictBase, unmasked: TensorDictBase) -> None:
    """Mask every other row, and fill those rows with other numbers and then with NaN."""
    real = torch.arange(len(batch)) % 2 == 0
    layout = batch.get("advantage", batch.get(("next", "reward"), None))
    mask = real.view(-1, *[1] * (layout.ndim - 1)).expand_as(layout).to(layout.device)

    def spoilt(fill: float) -> TensorDictBase:
        td = batch.clone()
        for value in tensors(td).values():
            if value.is_floating_point():
                value[~real] = fill
        return masked(td, mask)

    def masked(td: TensorDictBase, flags: torch.Tensor) -> TensorDictBase:
        for agents in td.get("others", {}).values():
            agents["mask"] = flags[..., :1, :].expand(*agents.shape, 1)
        return td.set("mask", flags)

    def scalars(out: TensorDictBase) -> TensorDictBase:
        return TensorDict({key: x for key, x in tensors(out).items() if not x.ndim})

    out, _ = _run(loss, masked(batch.clone(), mask))
    key = differing(scalars(out), scalars(_run(loss, spoilt(0.5))[0]), 1e-4)
    require(
        key is None,
        f"{key} depends on steps whose 'mask' is false",
        "leave those steps out of every loss, metric and normalisation",
    )
    require(
        out["count"] < unmasked["count"],
        "'count' includes steps whose 'mask' is false",
        "count only what the loss averages over",
    )
    require(
        _finite(*_run(loss, spoilt(torch.nan))),
        "a NaN in a masked step reaches the loss or its gradient",
        "drop or replace those steps' inputs before the networks run; masking outputs is too late",
    )
    out, grads = _run(loss, masked(batch.clone(), torch.zeros_like(mask)))
    require(
        _finite(out, grads) and not any(grad.any() for grad in grads),
        "with every step masked, the loss is not finite or still has a gradient",
        "divide by max(count, 1)",
    )
