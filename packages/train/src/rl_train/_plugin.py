from rl_core import Component, hookimpl

_COMPONENTS = [
    ("command", "train", "._commands:train", "Train from a recipe."),
    ("command", "eval", "._commands:evaluate", "Measure a run's policy."),
    ("command", "cross-play", "._commands:cross_play", "Let players meet, and rate them."),
    ("command", "resume", "._commands:resume", "Go on with a run."),
    ("command", "sweep", "._commands:sweep", "Train over settings and seeds, and rank them."),
    ("command", "report", "._commands:report", "Compare runs on one HTML page."),
    ("command", "export", "._commands:export", "Write a run's policy for torch alone, or ONNX."),
    ("logger", "tensorboard", "._loggers.tensorboard:TensorBoard", "Log for TensorBoard."),
    ("logger", "wandb", "._loggers.wandb:WandB", "Log to Weights & Biases."),
    ("logger", "mlflow", "._loggers.mlflow:MLflow", "Log to MLflow."),
    ("collector", "steps", ":Collector", "A fixed number of steps from each env."),
    ("collector", "episodes", ":EpisodeCollector", "One whole episode from each env."),
    (
        "collector",
        "sync",
        ":MultiSyncCollector",
        "Worker processes that all use the latest weights.",
    ),
    ("collector", "async", ":MultiAsyncCollector", "Worker processes that go on during updates."),
    (
        "collector",
        "self-play",
        "._collect.self_play:SelfPlayCollector",
        "Some episodes are against past selves.",
    ),
    (
        "opponents",
        "pool",
        "._collect.self_play:OpponentPool",
        "A uniform sample of the policy's past weights.",
    ),
    ("loss", "distill", ":DistillLoss", "A student learns the actions of another run's policy."),
    ("learner", "on-policy", ":OnPolicyLearner", "Epochs of minibatches over each fresh batch."),
    ("optimizer", "adam", ":Adam", "Adam, with gradient clipping and a schedule."),
    (
        "adapter",
        "torch-optimizer",
        ":TorchOptimizer",
        "Lets any of torch.optim's optimisers train.",
    ),
    ("adapter", "player", "._deploy.players:load_player", "Loads an opponent by its name."),
    (
        "adapter",
        "return-scaler",
        "._learn.reward_scale:ReturnScaler",
        "Gives any learner a running reward scale.",
    ),
    (
        "adapter",
        "compiled-update",
        "._learn.compiled_update:CompiledUpdate",
        "Runs an update step as one graph.",
    ),
]
_RECIPES = {
    "cartpole-ppo": "PPO balances CartPole-v1 in seconds.",
    "cartpole-tensor-ppo": "The same in a tensor env, with acting and learning compiled.",
    "pendulum-ppo": "PPO swings up Pendulum-v1, with continuous actions.",
    "halfcheetah-ppo": "PPO runs MuJoCo's HalfCheetah-v5.",
    "hopper-ppo": "PPO hops in MuJoCo's Hopper-v5.",
    "walker2d-ppo": "PPO walks in MuJoCo's Walker2d-v5.",
    "pong-ppo": "PPO plays Atari's Pong from pixels, in worker processes.",
}


@hookimpl
def rl_components() -> list[Component]:
    return [
        *(Component(kind, name, f"rl_train{to}", text) for kind, name, to, text in _COMPONENTS),
        *(
            Component("recipe", name, f"rl_train:recipes/{name}.toml", text)
            for name, text in _RECIPES.items()
        ),
    ]
