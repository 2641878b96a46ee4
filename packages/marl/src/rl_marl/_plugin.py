from rl_core import Component, hookimpl

_COMPONENTS = [
    ("env", "vmas", "VmasEnv", "Any VMAS scenario."),
    ("env", "pettingzoo", "PettingZooEnv", "Any PettingZoo parallel environment."),
    ("module", "multi-agent", "MultiAgentActorCritic", "A policy and a critic for each team."),
]
_RECIPES = {
    "vmas-navigation-mappo": "MAPPO steers three agents to their goals.",
    "mpe-spread-ippo": "IPPO spreads three agents over three landmarks.",
    "mpe-speaker-listener-mappo": "MAPPO trains two unlike teams to communicate.",
}


@hookimpl
def rl_components() -> list[Component]:
    return [
        *(Component(kind, name, f"rl_marl:{to}", text) for kind, name, to, text in _COMPONENTS),
        *(
            Component("recipe", name, f"rl_marl:recipes/{name}.toml", text)
            for name, text in _RECIPES.items()
        ),
    ]
