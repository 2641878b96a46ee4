"""The checks of a module."""

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import InteractionType, set_interaction_type
from torch import nn

from rl_core import optional
from rl_core._errors import UsageError
from rl_core._modes import eval_mode
from rl_core._protocols import Module
from rl_core._specs import Composite, Spec
from rl_core.testing._common import (
    covers,
    describe,
    differing,
    name,
    require,
    rooted,
    seeded,
    tensors,
)


def check_module(
    module: Module, observation_spec: Composite, action_spec: Spec | None = None
) -> None:
    """Run `module` on random observations, and check that it keeps the protocol.

    It finds undeclared inputs and outputs, changed inputs, reused output tensors and outputs that
    are not finite. Given an `action_spec`, it also checks the module as a policy: its actions'
    shapes, their log-probabilities, their gradient, and its critic if it has one.
    """
    with seeded(), eval_mode(module):
        td = observation_spec.rand((5,))
        for key, value in tensors(td).items():
            if key[-1].endswith("mask"):
                value.fill_(1)
        step = _check_keys(module, td)
        if action_spec is None:
            return
        for key, spec in rooted(action_spec).leaves():
            action = step.get(key, None)
            fits = isinstance(action, torch.Tensor) and action.shape == (5, *spec.shape)
            require(  # continuous actions may leave their bounds, since envs clip them
                fits
                and (
                    action.is_floating_point()
                    if spec.dtype.is_floating_point
                    else spec.is_in(action)
                ),
                f"for 5 steps, {name(key)} is {describe(action)}, but its spec is {spec}",
                "size the output from the action spec",
            )
        actors: Any = getattr(module, "actor_network", module)
        critics: Any = getattr(module, "critic_network", None)
        for team in actors if isinstance(actors, Mapping | nn.ModuleDict) else [()]:
            own = step[team].copy()
            if team:  # as a loss sees it: with the shared entries, and no agent axis in the batch
                own.batch_size = step.batch_size
                own.update(step.exclude(*actors)).set("others", step.select(*actors).exclude(team))
            _check_policy(actors[team] if team else actors, own)
            if critics is not None:
                _check_critic(critics[team] if team else critics, own)


@torch.no_grad()
def _check_keys(module: Module, td: TensorDictBase) -> TensorDictBase:
    for member in ("in_keys", "out_keys"):
        require(hasattr(module, member), f"the module has no {member}", "list those keys in it")

    def run(inputs: TensorDictBase) -> Any:
        with seeded(), set_interaction_type(InteractionType.RANDOM):
            return module(inputs)

    given = td.clone()
    out = run(given.copy())
    require(isinstance(out, TensorDictBase), "the module returned no TensorDict", "return td")
    key = differing(td.exclude(*module.out_keys), given.exclude(*module.out_keys))
    require(key is None, f"the module changed its input {key}", "compute a new tensor instead")
    for written, value in tensors(out).items():
        require(
            covers(module.out_keys, written) or value is given.get(written, None),
            f"the module wrote {name(written)}, which is not declared",
            "add it to out_keys",
        )
        require(not value.isnan().any(), f"{name(written)} holds NaN", "look for a log or 0 / 0")
    for declared in module.out_keys:
        require(declared in out, f"the module did not write {name(declared)}", "correct out_keys")

    copy = out.clone()
    run(td.flip(0).clone())
    key = differing(copy, out)
    require(key is None, f"a second call changed the first call's {key}", "return new tensors")
    try:
        alone = run(td.select(*module.in_keys, strict=False).clone())
        fault = differing(alone.select(*module.out_keys), copy.select(*module.out_keys), 1e-6)
    except KeyError as error:
        fault = str(error)
    require(
        fault is None,
        f"given only its in_keys, the module fails or answers otherwise: {fault}",
        "add every entry that it reads to in_keys",
    )
    return copy


def _check_policy(actor: Any, step: TensorDictBase) -> None:
    if not hasattr(actor, "get_dist"):
        return  # a deterministic or value-based policy
    require(
        "action_log_prob" in step,
        "the policy has get_dist, but wrote no 'action_log_prob'",
        "store the log-probability of the action as it acts",
    )
    stored = step["action_log_prob"]
    for method in ("build_dist_from_params", "get_dist"):
        require(hasattr(actor, method), f"the policy has no {method}", "see rl_core.Policy")
        try:
            log_prob = getattr(actor, method)(step.copy()).log_prob(step["action"])
        except UsageError:
            if method == "get_dist":
                raise
            continue  # it says that its parameters are too many to store
        if optional.Module(actor).minibatch_unit != "step" and log_prob.ndim > stored.ndim:
            log_prob = log_prob.squeeze(-1)  # it scored sequences of one step
        require(
            log_prob.shape == stored.shape and torch.allclose(log_prob, stored, 1e-3, 1e-3),
            f"{method} scores the stored action as {describe(log_prob)}, but 'action_log_prob' is "
            f"{describe(stored)}, so PPO's ratio would not start at 1",
            "score the very action that is stored, summed over its dimensions",
        )
    require(log_prob.requires_grad, "get_dist gives no gradient", "do not detach its parameters")


def _check_critic(critic: Module, step: TensorDictBase) -> None:
    value = _check_keys(critic, step.exclude("state_value")).get("state_value", None)
    if value is not None and "action_log_prob" in step:
        shape = (*step["action_log_prob"].shape, 1)
        require(
            value.shape == shape,
            f"the critic's 'state_value' is {describe(value)} beside log-probabilities of shape "
            f"{list(shape[:-1])}",
            "give one log-probability for each step, and a value with a last axis of size 1",
        )
