"""The value estimators on random steps, 10% of which end an episode."""

import functools
from typing import Any

import torch

from rl_bench._harness.side import Rows, Side
from rl_objectives import functional

_FUNCTIONS = {
    "gae": "generalized_advantage_estimate",
    "td0": "td0_return_estimate",
    "td1": "td1_return_estimate",
    "td-lambda": "td_lambda_return_estimate",
}


def rows(device: str = "cpu") -> Rows:
    return {
        f"{kind} {envs}x{steps}{', per-step gamma' * per_step}": functools.partial(
            _row, kind, envs, steps, per_step, device
        )
        for kind in _FUNCTIONS
        for envs, steps in ((300, 500), (32, 512), (1, 512))
        for per_step in (False, True)
    }


def _row(kind: str, envs: int, steps: int, per_step: bool, device: str) -> dict[str, Any]:
    torch.manual_seed(0)
    value, next_value, reward = (torch.randn(envs, steps, 1, device=device) for _ in range(3))
    done = torch.rand(envs, steps, 1, device=device) < 0.1
    terminated = done & (torch.rand(envs, steps, 1, device=device) < 0.5)
    gamma = torch.full_like(reward, 0.99) if per_step else 0.99
    arguments = {
        "gae": (gamma, 0.95, value, next_value, reward, done, terminated),
        "td0": (gamma, next_value, reward, terminated),
        "td1": (gamma, next_value, reward, done, terminated),
        "td-lambda": (gamma, 0.95, next_value, reward, done, terminated),
    }[kind]
    name = _FUNCTIONS[kind]

    def peer() -> dict[str, Side]:
        from torchrl.objectives.value import functional as theirs

        forms = {"TorchRL": name, "TorchRL, vectorised": f"vec_{name}"}
        if kind == "gae" and per_step:
            del forms["TorchRL"]  # its loop takes only a scalar gamma
        return {
            label: functools.partial(getattr(theirs, form), *arguments)
            for label, form in forms.items()
            if hasattr(theirs, form)
        }

    return {
        "ours": functools.partial(getattr(functional, name), *arguments),
        "peer": peer,
        "check": functools.partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4),
        "target": 1 if kind == "td0" else 10,
    }
