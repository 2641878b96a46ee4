"""Replaying sequences, for networks with memory (Kapturowski et al. 2019, R2D2)."""

import torch
from tensordict import TensorDictBase

from rl_offpolicy._replay.buffer import ReplayBuffer


def sample_sequences(buffer: ReplayBuffer, count: int, length: int, burn_in: int) -> TensorDictBase:
    """`[count, burn_in + length]` steps, each row from one episode, around a sampled step.

    `collector.mask` is false for the burn-in, which only refreshes a stored state, and for the
    padding after an episode's end. A row from an episode's start needs no burn-in, so that an
    episode's first steps are learnt from about as often as the others.
    """
    drawn = buffer.sample(count)
    starts, _ = buffer.move(drawn["index"], -burn_in - length // 2)
    slots, steps = buffer.follow(starts, burn_in + length)
    rows = buffer[slots.flatten()].reshape(slots.shape)
    time, first = torch.arange(burn_in + length), buffer.move(starts, -1)[1] == 0
    learnt = (time < steps[:, None]) & ((time >= burn_in) | first[:, None])
    rows["collector", "mask"] = learnt.to(next(iter(rows.values(True, True))).device)
    for key in {"index", "priority_weight"} & {*drawn.keys()}:
        rows[key] = drawn[key].unsqueeze(1).expand(slots.shape)
    return rows
