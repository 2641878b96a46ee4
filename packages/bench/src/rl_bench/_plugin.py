from rl_core import Component, hookimpl

_BENCHMARKS = {
    "ppo": "Eager PPO end to end, against Stable-Baselines3.",
    "compiled": "Compiled PPO, SAC and DQN, against Stable-Baselines3.",
    "robots": "Batched simulators, against rsl_rl and Gymnasium's vector env.",
    "estimators": "Value estimators, against TorchRL.",
    "losses": "On-policy losses, eager and compiled, against TorchRL.",
    "rollouts": "Rollouts in single, transformed, serial and parallel envs, against TorchRL.",
    "step-mdp": "step_mdp with each of its flags, against TorchRL.",
    "collectors": "Collectors with and without workers, against TorchRL.",
    "offpolicy": "Off-policy losses, eager and compiled, against TorchRL.",
    "replay": "Replay buffers, against TorchRL.",
    "marl": "Multi-agent networks and MAPPO and QMIX end to end, against TorchRL.",
    "llm": "The hashing env and the prefix forest, against TorchRL.",
    "llm-grpo": "A GRPO step on distilgpt2, against no sharing and against TRL.",
    "agents": "An agent's episodes, against transformers' continuous batching and TRL.",
    "scaling": "Time and memory at ten times the usual size.",
}
_AGAINST_OTHER_COMPILERS = {
    "rltools": "Compiled SAC, against RLtools.",
    "sbx": "Compiled PPO, SAC and DQN, against SBX.",
    "rejax": "Compiled PPO in tensor envs, against Rejax.",
}


@hookimpl
def rl_components() -> list[Component]:
    return [
        Component("command", "bench", "rl_bench._command:main", "Measure speed and learning."),
        *(
            Component("benchmark", name, f"rl_bench._rows.{name.replace('-', '_')}:rows", summary)
            for name, summary in _BENCHMARKS.items()
        ),
        # Last, since a process cannot fork once it has started JAX.
        *(
            Component("benchmark", name, f"rl_bench._rows.compiled:{name}_rows", summary)
            for name, summary in _AGAINST_OTHER_COMPILERS.items()
        ),
        Component("benchmark", "spread", "rl_bench._rows.spread:rows", "MAPPO, against JaxMARL."),
    ]
