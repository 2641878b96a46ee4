from rl_core import Component, hookimpl

_TRANSFORMS = [
    ("step-counter", "StepCounter", "Count an episode's steps, and limit them."),
    ("reward-sum", "RewardSum", "Sum an episode's rewards."),
    ("reward-clip", "RewardClipping", "Clip the rewards that are learnt from."),
    ("common-reward", "CommonReward", "Let each agent learn from its team's reward."),
    ("frame-stack", "CatFrames", "Join the last few observations."),
    ("grayscale", "GrayScale", "Turn RGB images grey."),
    ("resize", "Resize", "Resize images."),
]
_TASKS = [
    ("CartPole-v1", "CartPole", "Keep a pole upright on a cart."),
    ("Pendulum-v1", "Pendulum", "Swing a pendulum up."),
    ("Acrobot-v1", "Acrobot", "Swing two links up by the joint between them."),
    ("MountainCar-v0", "MountainCar", "Rock a car out of a valley."),
    ("MountainCarContinuous-v0", "MountainCarContinuous", "The same, with a throttle."),
]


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
            "env",
            "tensor",
            "rl_envs:TensorEnv",
            "An env written in torch, which compiles with the policy.",
            example={"id": "Pendulum-v1", "num_envs": 2, "max_episode_steps": 9},
        ),
        Component("env", "tensor-team", "rl_envs:TensorTeamEnv", "The same, with teams."),
        Component(
            "env", "batched", "rl_envs:BatchedEnv", "A simulator that steps batches, as Isaac Lab."
        ),
        Component("env", "mujoco", "rl_envs:MujocoEnv", "A task of your own on a MuJoCo model."),
        Component(
            "env-finder", "gym", "rl_envs._gym.make:env_table", "Lets `train` take a Gymnasium id."
        ),
        *(
            Component("task", name, f"rl_envs._tensor.classic_control:{to}", text)
            for name, to, text in _TASKS
        ),
        *(Component("transform", name, f"rl_envs:{to}", text) for name, to, text in _TRANSFORMS),
        Component(
            "adapter", "transformed", "rl_envs:TransformedEnv", "Applies a recipe's env.transforms."
        ),
        Component(
            "adapter", "side-rewards", "rl_envs:SideRewards", "Applies a recipe's env.sides."
        ),
        Component(
            "converter",
            "gym-space",
            "rl_envs._gym.spaces:codec",
            "Gymnasium spaces, for env authors.",
        ),
    ]
