from rl_core import Component, hookimpl


@hookimpl
def rl_components() -> list[Component]:
    return [
        Component(
            "env",
            "gym",
            "rl_envs:GymEnv",
            "Any Gymnasium environment, by its id.",
            example={"id": "Pendulum-v1", "num_envs": 2, "max_episode_steps": 9},
        ),
        Component(
            "converter", "gym-space", "rl_envs._spaces:codec", "Gymnasium spaces, for env authors."
        ),
    ]
