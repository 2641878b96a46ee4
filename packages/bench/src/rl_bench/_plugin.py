from rl_core import Component, hookimpl

_BENCHMARKS = {
    "ppo": "PPO end to end, against Stable-Baselines3.",
    "estimators": "Value estimators, against TorchRL.",
    "losses": "On-policy losses, eager and compiled, against TorchRL.",
    "marl": "Multi-agent networks and MAPPO end to end, against TorchRL.",
}


@hookimpl
def rl_components() -> list[Component]:
    return [
        Component("command", "bench", "rl_bench._command:main", "Time rl-core against its peers."),
        *(
            Component("benchmark", name, f"rl_bench._rows.{name.replace('-', '_')}:rows", summary)
            for name, summary in _BENCHMARKS.items()
        ),
    ]
