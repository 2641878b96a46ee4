"""`step_mdp` on flat and on nested keys, with every choice of its flags."""

import functools
import itertools
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

import rl_core
from rl_bench._harness.side import Rows, Side


def rows() -> Rows:
    flags = ("keep_other", "exclude_reward", "exclude_done", "exclude_action")
    found: Rows = {}
    for nested, values in itertools.product(
        (False, True), itertools.product((True, False), repeat=4)
    ):
        options = dict(zip(flags, values, strict=True))
        chosen = ", ".join(flag for flag, on in options.items() if on) or "no flag"
        name = f"{'nested' if nested else 'flat'}, {chosen}"
        found[name] = functools.partial(_row, nested, options)
    return found


def _row(nested: bool, options: dict[str, Any]) -> dict[str, Any]:
    def entries(*names: str) -> TensorDict:
        own = TensorDict({name: torch.randn(4, 1) for name in names}, [4])
        return TensorDict(agent=own, batch_size=[4]) if nested else own

    td = entries("observation", "action", "done", "other")
    td["next"] = entries("observation", "reward", "done")
    if nested:
        options = options | {
            f"{name}_keys": ("agent", name) for name in ("reward", "done", "action")
        }

    def peer() -> dict[str, Side]:
        from torchrl.envs.utils import step_mdp

        return {"TorchRL": lambda: step_mdp(td, **options)}

    def check(ours: TensorDictBase, theirs: TensorDictBase) -> None:
        assert set(ours.keys(True, True)) == set(theirs.keys(True, True)), "the keys differ"
        assert (ours == theirs).all(), "the values differ"

    return {
        "ours": lambda: rl_core.step_mdp(td, **options),
        "peer": peer,
        "check": check,
        "target": 1,
    }
