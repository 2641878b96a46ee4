"""Buffers and steps whose every row can be told from the others."""

import itertools

import torch
from tensordict import TensorDict

from rl_offpolicy import LazyMemmapStorage, LazyTensorStorage, ListStorage, ReplayBuffer

STORAGES = [LazyTensorStorage, LazyMemmapStorage, ListStorage]


def buffer(capacity, sampler=None, storage=LazyTensorStorage, batch_size=8):
    return ReplayBuffer(storage=storage(capacity), sampler=sampler, batch_size=batch_size)


def numbered(start, stop):
    number = torch.arange(start, stop)
    pixels = number.view(-1, 1, 1).expand(-1, 2, 3).to(torch.uint8)
    nested = {"half": number.bfloat16(), "odd": number % 2 == 1}
    return TensorDict({"number": number, "pixels": pixels, "nested": nested}, [len(number)])


def steps(episode, time, done=None):
    """Steps whose observation is their episode and time, and whose reward is their time + 1."""
    episode, time = torch.broadcast_tensors(torch.as_tensor(episode), torch.as_tensor(time))
    done = (time < 0 if done is None else torch.as_tensor(done)).unsqueeze(-1)
    following = {
        "observation": torch.stack([episode, time + 1], -1),
        "reward": time.unsqueeze(-1) + 1.0,
        **{"done": done, "terminated": done, "truncated": torch.zeros_like(done)},
    }
    entries = {"observation": torch.stack([episode, time], -1), "is_init": time.unsqueeze(-1) == 0}
    return TensorDict(
        {**entries, "next": following, "collector": {"traj_ids": episode}}, time.shape
    )


def contents(replay, key="number"):
    return sorted(replay[:][key].tolist())


def films(envs, lengths, seed, *, stack=3, axis=0, padding="repeat", dtype=torch.uint8, ends=0.15):
    """Batches of stacked 16x17 frames. Some frames stand still, and some steps are fillers."""
    random, names = torch.Generator().manual_seed(seed), itertools.count()

    def chance(p):
        return bool(torch.rand((), generator=random) < p)

    def frame():
        return torch.randint(256, (16, 17), generator=random).to(dtype)

    def start():
        first = frame()
        pad = {"repeat": lambda: first, "zero": lambda: first * 0, "other": frame}[padding]
        return next(names), [*(pad() for _ in range(stack - 1)), first]

    playing = [start() for _ in range(envs)]
    for length in lengths:
        rows = []
        for env, _ in itertools.product(range(envs), range(length)):
            episode, seen = playing[env]
            real, done = not chance(ends / 3), chance(ends)
            ahead = [*seen[1:], seen[-1] if chance(ends) else frame()]
            following = {
                "observation": torch.stack(ahead, axis),
                "reward": torch.rand(1, generator=random),
                "done": [done],
            }
            row = {"observation": torch.stack(seen, axis), "mask": [real], "next": following}
            rows.append(TensorDict(row | {"collector": {"traj_ids": episode}}))
            if real:
                playing[env] = start() if done else (episode, ahead)
        yield torch.stack(rows).view(envs, length)
