"""QMIX on VMAS navigation, with BenchMARL's default sizes: 10 envs, batches of 128 and 256x256.

BenchMARL takes an update for every six frames, and moves its targets softly after each.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from tensordict.nn import TensorDictModule, TensorDictSequential

from rl_bench._harness.side import Side
from rl_bench._rows.compiled import steady
from rl_bench._rows.work import Work, training_row
from rl_core import UsageError

AGENTS, ENVS, STEPS, UPDATES, BATCH, HIDDEN, CAPACITY = 3, 10, 60, 100, 128, [256, 256], 100_000


def row(device: str) -> dict[str, Any]:
    if device != "cpu":
        raise UsageError("it runs only on a CPU")
    env = {"name": "vmas", "scenario": "navigation", "n_agents": AGENTS, "num_envs": ENVS}
    changes = {
        "env": env | {"continuous_actions": False},
        "module": {"hidden": HIDDEN, "activation": "tanh", "init_random_frames": 0},
        "loss": {"name": "qmix", "tau": 0.005, "target_update_interval": 1},
        "collector": {"steps": STEPS},
        "buffer": {"batch_size": BATCH},
        "storage": {"max_size": CAPACITY},
        "learner": {"learning_starts": 0, "updates_per_frame": UPDATES / (ENVS * STEPS)},
        "optimizer": {"max_grad_norm": 5.0},
    }
    ours, _, close = steady("vmas-navigation-qmix", changes, 1)

    def peer() -> dict[str, Side]:
        import torchrl  # noqa: F401

        return {"TorchRL": functools.partial(next, _torchrl())}

    return training_row(ours, peer, 2, close=close)


def _torchrl() -> Iterator[Work]:
    """Its buffer keeps only what the loss reads, and its optimiser is fused."""
    from torchrl import data, modules, objectives
    from torchrl.collectors import Collector
    from torchrl.envs import VmasEnv
    from torchrl.objectives.multiagent import QMixerLoss

    torch.manual_seed(0)
    env = VmasEnv(
        "navigation",
        num_envs=ENVS,
        max_steps=100,
        n_agents=AGENTS,
        continuous_actions=False,
        seed=0,
    )
    observation, values, chosen = (
        ("agents", x) for x in ("observation", "action_value", "chosen_action_value")
    )
    width, spec = env.observation_spec[observation].shape[-1], env.full_action_spec_unbatched
    network = modules.MultiAgentMLP(
        width,
        spec[env.action_key].n,
        AGENTS,
        centralized=False,
        share_params=True,
        num_cells=HIDDEN,
    )
    greedy = modules.QValueModule("categorical", values, None, [env.action_key, values, chosen])
    policy = TensorDictSequential(TensorDictModule(network, [observation], [values]), greedy)
    exploration = modules.EGreedyModule(spec, action_key=env.action_key)
    mixer = modules.QMixer((AGENTS, width), 32, AGENTS, "cpu")
    mixing = TensorDictModule(mixer, [chosen, observation], ["chosen_action_value"])
    loss = QMixerLoss(policy, mixing, delay_value=True, action_space="categorical")
    loss.set_keys(action_value=values, local_value=chosen, action=env.action_key)
    loss.make_value_estimator(gamma=0.99)
    targets = objectives.SoftUpdate(loss, tau=0.005)
    optimizer = torch.optim.Adam(loss.parameters(), 3e-4, fused=True)
    buffer = data.ReplayBuffer(storage=data.LazyTensorStorage(CAPACITY), batch_size=BATCH)
    following = [("next", key) for key in (observation, "reward", "done", "terminated")]

    acting = TensorDictSequential(policy, exploration)
    for batch in Collector(env, acting, frames_per_batch=ENVS * STEPS, total_frames=-1):
        batch["next", "reward"] = batch["next", env.reward_key].mean(-2)
        buffer.extend(batch.select(observation, env.action_key, *following).reshape(-1))
        exploration.step(batch.numel())
        for _ in range(UPDATES):
            loss(buffer.sample())["loss"].backward()
            torch.nn.utils.clip_grad_norm_(loss.parameters(), 5.0)
            optimizer.step()
            optimizer.zero_grad()
            targets.step()
        yield Work(batch.numel(), UPDATES)
