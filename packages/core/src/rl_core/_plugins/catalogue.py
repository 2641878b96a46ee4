"""Where to get a component that is not installed. This only words an error; it loads nothing."""

import importlib.metadata
import json
import shlex
from urllib.parse import unquote, urlparse

# The project's own plugins, by folder, with the components that users name.
CATALOGUE = {
    "agents": {
        "command": "serve",
        "adapter": "agent-host",
        "sampler": "vllm",
        "env": "verifiers",
        "agent": "openenv notes",
        "prompts": "notes",
        "recipe": "agent-grpo",
    },
    "bench": {"command": "bench"},
    "compile": {"adapter": "compiled"},
    "envs": {
        "env": "gym tensor tensor-team batched mujoco",
        "task": "CartPole-v1 Pendulum-v1 Acrobot-v1 MountainCar-v0 MountainCarContinuous-v0",
        "transform": "step-counter reward-sum reward-clip frame-stack grayscale resize "
        "common-reward",
        "adapter": "transformed side-rewards",
        "converter": "gym-space",
        "env-finder": "gym",
    },
    "envs-llm": {
        "command": "search",
        "env": "llm-hashing prompts demonstrations preferences",
        "loss": "gkd",
        "module": "causal-lm",
        "collector": "completions branching demonstrations",
        "reward": "match classifier",
        "prompts": "lastword secrets",
        "environment": "secrets",
        "recipe": "lastword-grpo lastword-ppo lastword-sft lastword-dpo secrets-grpo chat-grpo "
        "chat-gkd",
    },
    "marl": {
        "env": "vmas pettingzoo gym-team",
        "env-finder": "teams",
        "task": "simple_spread_v4 simple_speaker_listener_v4 simple_tag_v4 connect_four_v3",
        "mixer": "qmix vdn",
        "module": "multi-agent",
        "recipe": "vmas-navigation-mappo vmas-navigation-maddpg vmas-navigation-masac "
        "mpe-spread-ippo mpe-speaker-listener-mappo foraging-vdn tictactoe-self-play "
        "vmas-navigation-qmix mpe-spread-tensor-mappo connect-four-self-play",
    },
    "objectives": {
        "loss": "ppo-clip ppo-kl ppo a2c reinforce grpo cispo sft dpo",
        "estimator": "gae td0 td1 td-lambda vtrace group-relative identity",
    },
    "offpolicy": {
        "loss": "dqn distributional-dqn pqn ddpg td3 sac redq tqc crossq flash-sac cql iql bc "
        "qmix vdn maddpg masac",
        "module": "q-value stochastic-actor-critic deterministic-actor-critic",
        "learner": "off-policy offline",
        "buffer": "replay hindsight",
        "storage": "tensor memmap list",
        "sampler": "random without-replacement slice prioritized",
        "saver": "buffer",
        "adapter": "recorder",
        "recipe": "cartpole-dqn pendulum-ddpg pendulum-td3 pendulum-sac pendulum-redq "
        "pendulum-cql pendulum-iql cartpole-c51 cartpole-sac cartpole-bc minatar-dqn "
        "minatar-pqn halfcheetah-sac hopper-sac walker2d-sac point-maze-her",
    },
    "train": {
        "command": "train eval cross-play resume sweep report export",
        "collector": "steps episodes sync async self-play",
        "opponents": "pool",
        "learner": "on-policy",
        "loss": "distill",
        "optimizer": "adam",
        "adapter": "torch-optimizer compiled-update player return-scaler",
        "logger": "tensorboard wandb mlflow",
        "recipe": "cartpole-ppo cartpole-tensor-ppo pendulum-ppo halfcheetah-ppo hopper-ppo "
        "walker2d-ppo pong-ppo",
    },
}


def supplier(kind: str, name: str) -> str | None:
    """The plugin of ours that offers this component."""
    for folder, kinds in CATALOGUE.items():
        if name in kinds.get(kind, "").split():
            return f"rl-{folder}"
    return None


def install_hint(plugin: str) -> str:
    """How to install `plugin`. Ours are not on PyPI, so they come from where the core did."""
    folder = plugin.removeprefix("rl-")
    if folder not in CATALOGUE or folder == plugin:
        return f"Install the plugin {plugin}."
    origin = json.loads(
        importlib.metadata.distribution("rl-core").read_text("direct_url.json") or "{}"
    )
    url = origin.get("url", "")
    if "vcs_info" in origin:
        source = f"git+{url}@{origin['vcs_info']['commit_id']}#subdirectory=packages/{folder}"
    elif "dir_info" in origin and origin["dir_info"].get("editable"):
        source = unquote(urlparse(url).path).removesuffix("core") + folder
    else:
        return (
            f"Install the plugin {plugin}: in rl-core's source, run pip install ./packages/{folder}"
        )
    return f"Install the plugin {plugin}: pip install {shlex.quote(source)}"
