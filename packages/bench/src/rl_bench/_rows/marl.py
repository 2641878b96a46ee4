"""Multi-agent networks, and MAPPO and QMIX on VMAS navigation, compiled and in steady state."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from tensordict.nn import TensorDictModule

import rl_marl
from rl_bench._harness.side import Rows, Side
from rl_bench._rows import qmix
from rl_bench._rows.compiled import steady
from rl_bench._rows.losses import LocScale
from rl_bench._rows.work import Work, training_row
from rl_core import UsageError

AGENTS, ENVS, STEPS, EPOCHS, MINIBATCH = 3, 256, 50, 4, 1600


def rows(device: str = "cpu") -> Rows:
    return {
        "unshared MLP, batch 32": functools.partial(_mlp, 32, 2.2, device),
        "unshared MLP, batch 1024": functools.partial(_mlp, 1024, 1.1, device),
        "MAPPO, compiled": functools.partial(_mappo, device),
        "QMIX, compiled": functools.partial(qmix.row, device),
    }


def _mlp(batch: int, target: float, device: str) -> dict[str, Any]:
    options: Any = {"centralized": False, "share_params": False, "num_cells": [64, 64]}
    ours = rl_marl.MultiAgentMLP(18, 5, 8, **options, device=device)
    x = torch.randn(batch, 8, 18, device=device)

    def peer() -> dict[str, Side]:
        from torchrl.modules import MultiAgentMLP

        theirs = MultiAgentMLP(18, 5, 8, **options, device=device)
        for name, parameter in ours.net.named_parameters():
            theirs.params[tuple(name.split("."))].data.copy_(parameter)
        return {"TorchRL": lambda: theirs(x)}

    check = torch.testing.assert_close
    return {"ours": lambda: ours(x), "peer": peer, "check": check, "target": target}


def _mappo(device: str) -> dict[str, Any]:
    if device != "cpu":
        raise UsageError("it runs only on a CPU")

    changes = {"env.num_envs": ENVS, "learner.minibatch_size": MINIBATCH}
    ours, _, close = steady("vmas-navigation-mappo", changes, 1)

    def peer() -> dict[str, Side]:
        import torchrl  # noqa: F401

        return {"TorchRL": functools.partial(next, _torchrl_mappo())}

    return training_row(ours, peer, 1.8, close=close)


def _torchrl_mappo() -> Iterator[Work]:
    """The same settings, with minibatches cut straight from the batch rather than a buffer."""
    from torchrl.collectors import Collector
    from torchrl.envs import VmasEnv
    from torchrl.modules import MultiAgentMLP, ProbabilisticActor, TanhNormal
    from torchrl.objectives import ClipPPOLoss
    from torchrl.objectives.value import GAE

    torch.manual_seed(0)
    env = VmasEnv("navigation", num_envs=ENVS, max_steps=100, n_agents=AGENTS, seed=0)
    observation, value = ("agents", "observation"), ("agents", "state_value")
    params: Any = [("agents", "loc"), ("agents", "scale")]
    width = env.observation_spec[observation].shape[-1]
    network = functools.partial(MultiAgentMLP, width, share_params=True, num_cells=[64, 64])
    policy = LocScale(network(2, AGENTS, centralized=False), torch.nn.Parameter(torch.zeros(2)))
    actor = ProbabilisticActor(
        TensorDictModule(policy, [observation], params),
        in_keys=params,
        out_keys=[env.action_key],
        distribution_class=TanhNormal,
        return_log_prob=True,
    )
    critic = TensorDictModule(network(1, AGENTS, centralized=True), [observation], [value])
    loss = ClipPPOLoss(
        actor,
        critic,
        entropy_bonus=False,
        loss_critic_type="l2",
        normalize_advantage=True,
        normalize_advantage_exclude_dims=(-2,),
        functional=False,
    )
    flags = {name: ("agents", name) for name in ("done", "terminated")}
    loss.set_keys(reward=env.reward_key, action=env.action_key, value=value, **flags)
    estimator = GAE(gamma=0.99, lmbda=0.9, value_network=critic, vectorized=False)
    estimator.set_keys(reward=env.reward_key, value=value, **flags)
    optimizer = torch.optim.Adam(loss.parameters(), 3e-3, fused=True)

    for batch in Collector(env, actor, frames_per_batch=ENVS * STEPS, total_frames=-1):
        for name, key in flags.items():
            batch["next", key] = batch["next", name][..., None].expand(ENVS, STEPS, AGENTS, 1)
        with torch.no_grad():
            data = estimator(batch).exclude("next", ("agents", "info"), "collector").reshape(-1)
        updates = 0
        for _ in range(EPOCHS):
            for chosen in torch.randperm(len(data)).split(MINIBATCH):
                out = loss(data[chosen])
                (out["loss_objective"] + out["loss_critic"]).backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()
                updates += 1
        yield Work(len(data), updates)
