from rl_core import Component, hookimpl

_VMAS = {"scenario": "simple_tag", "num_envs": 2, "max_steps": 9}
_MPE = {"id": "mpe2.simple_speaker_listener_v4"}
_RECIPES = {
    "vmas-navigation-mappo": "MAPPO steers three agents to their goals.",
    "mpe-spread-ippo": "IPPO spreads three agents over three landmarks.",
    "mpe-speaker-listener-mappo": "MAPPO trains two unlike teams to communicate.",
}


@hookimpl
def rl_components() -> list[Component]:
    return [
        Component("env", "vmas", "rl_marl:VmasEnv", "Any VMAS scenario.", example=_VMAS),
        Component(
            "env",
            "pettingzoo",
            "rl_marl:PettingZooEnv",
            "Any PettingZoo parallel env.",
            example=_MPE,
        ),
        Component(
            "module",
            "multi-agent",
            "rl_marl:MultiAgentActorCritic",
            "A policy and a critic for each team.",
            example={"env": {"name": "pettingzoo", **_MPE}},
        ),
        *(
            Component("recipe", name, f"rl_marl:recipes/{name}.toml", text)
            for name, text in _RECIPES.items()
        ),
    ]
