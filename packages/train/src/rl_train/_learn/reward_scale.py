"""Scaling rewards by the deviation of their discounted sum."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from tensordict import TensorDictBase

from rl_core.batch import real_steps
from rl_core.nn import RunningMoments


def unit_of(variance: torch.Tensor) -> float:
    """What rewards are divided by, where returns have that variance."""
    deviation = float(variance.sqrt())
    return deviation if deviation > 1e-6 else 1.0


class ReturnScaler:
    """The running deviation of the discounted return (Engstrom et al. 2020, arXiv:2005.12729).

    Sums go on by `collector.traj_ids`, so batches may come from any worker in any order.
    """

    def __init__(self) -> None:
        self.moments = RunningMoments()
        self._ids: NDArray[np.int64] = np.zeros(0, np.int64)
        self._sums: NDArray[np.float32] = np.zeros(0, np.float32)

    def update(self, data: TensorDictBase, gamma: float) -> float:
        """Add a batch, and return the factor for its rewards."""
        returns = data["next", "reward"].float().numpy(force=True).copy()  # NumPy starts sooner
        mask = real_steps(data, returns.shape[:-1])
        real = np.broadcast_to(mask is None or mask.numpy(force=True)[..., None], returns.shape)
        returns[~real] = 0
        decay = np.float32(gamma) * (real & ~data["next", "done"].numpy(force=True))
        ids = data.get(("collector", "traj_ids"), torch.arange(len(data)))
        ids = ids.numpy(force=True).reshape(len(data), -1)

        known, kept = len(self._ids), self._sums.reshape(-1, *returns.shape[2:])
        every, place = np.unique(np.concatenate([self._ids, ids[:, 0]]), return_inverse=True)
        table = np.zeros((len(every), *kept.shape[1:]), np.float32)
        table[place[:known]] = kept
        carried = table[place[known:]]
        with np.errstate(all="ignore"):
            for step, rate in zip(returns.swapaxes(0, 1), decay.swapaxes(0, 1), strict=True):
                step += carried
                carried = step * rate
        waiting = ~np.isin(place[:known], place[known:])
        going = carried.reshape(len(data), -1).any(1)
        self._ids = np.concatenate([self._ids[waiting], ids[going, -1]])
        self._sums = np.concatenate([kept[waiting], carried[going]])

        self.moments.update(torch.from_numpy(returns[real]))
        return 1 / unit_of(self.moments.var)

    def state_dict(self) -> dict[str, Any]:
        ids, sums = torch.from_numpy(self._ids), torch.from_numpy(self._sums)
        return {"moments": dict(self.moments.state_dict()), "ids": ids, "sums": sums}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.moments.load_state_dict(state["moments"])
        self._ids, self._sums = (state[key].numpy(force=True) for key in ("ids", "sums"))
