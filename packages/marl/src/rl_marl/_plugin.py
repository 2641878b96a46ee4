from rl_core import Component, hookimpl

_VMAS = {"scenario": "simple_tag", "num_envs": 2, "max_steps": 9}
_MPE = {"id": "mpe2.simple_speaker_listener_v4"}
_TASKS = [
    ("simple_spread_v4", "particles:Spread", "Agents cover landmarks."),
    ("simple_speaker_listener_v4", "particles:SpeakerListener", "One tells another where to go."),
    ("simple_tag_v4", "particles:Tag", "Adversaries chase agents."),
    ("connect_four_v3", "connect_four:ConnectFour", "Two players drop discs in turn."),
]
_RECIPES = {
    "vmas-navigation-mappo": "MAPPO steers three agents to their goals.",
    "vmas-navigation-maddpg": "MADDPG does the same from replay.",
    "vmas-navigation-masac": "MASAC does the same from replay.",
    "vmas-navigation-qmix": "QMIX does the same with discrete moves.",
    "foraging-vdn": "VDN teaches two agents to gather food.",
    "tictactoe-self-play": "PPO learns tic-tac-toe against its past selves.",
    "mpe-spread-ippo": "IPPO spreads three agents over three landmarks.",
    "mpe-spread-tensor-mappo": "MAPPO does so in a tensor env, with a whole rollout compiled.",
    "connect-four-self-play": "PPO learns Connect Four against its past selves, in a tensor env.",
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
            "Any PettingZoo env, parallel or turn-based.",
            example=_MPE,
        ),
        Component(
            "env",
            "gym-team",
            "rl_marl:GymTeamEnv",
            "A Gymnasium env with a tuple of agents.",
            example={"id": "Foraging-5x5-2p-1f-v3"},
        ),
        Component(
            "env-finder",
            "teams",
            "rl_marl._envs.ids:env_table",
            "Lets `train` take the id of a PettingZoo, VMAS, lbforaging or rware env.",
        ),
        *(Component("task", name, f"rl_marl._tasks.{to}", text) for name, to, text in _TASKS),
        Component("mixer", "qmix", "rl_marl:QMixer", "Weighs the agents' values by the state."),
        Component("mixer", "vdn", "rl_marl:VDNMixer", "Adds the agents' values up."),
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
