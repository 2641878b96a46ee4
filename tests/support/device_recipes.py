"""A tiny recipe of every kind, each of whose batches takes an update or more."""

import csv
from pathlib import Path

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from toys import Counter, Echo

import rl_train
from rl_core import Bounded, Composite, Unbounded


def merged(*recipes):
    whole = {}
    for recipe in recipes:
        for key, x in recipe.items():
            whole[key] = whole.get(key, {}) | x if isinstance(x, dict) else x
    return whole


class Parts(Echo):
    def __init__(self):
        box = spaces.Box(-1, 1, (2,))
        seen = spaces.Dict(place=box, kind=spaces.MultiDiscrete([2, 3]), raw=spaces.Box(0, np.inf))
        super().__init__(seen, spaces.Dict(choice=spaces.Discrete(3), force=box))


class InFloat64(Counter):
    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(observation=Unbounded(2, dtype=torch.float64))
        self.action_spec = Bounded(-1, 1, 1)

    def observe(self):
        return super().observe().double()

    def step(self, td):
        td = super().step(td)
        return td.set(("next", "reward"), td["next", "reward"].double())


class Batched:
    """A simulator on the run's device, whose episodes last `length` steps."""

    num_actions = 2

    def __init__(self, num_envs, device, length=3):
        self.time, self.length = torch.zeros(num_envs, 1, device=device), length

    def reset(self):
        return {"policy": self.time.zero_(), "critic": self.time + 1}, {}

    def step(self, action):
        over = self.time.add_(1) >= self.length
        info = {"final_obs": {"policy": self.time.clone()}, "log": {"time": self.time.clone()}}
        self.time.mul_(~over)
        return (
            {"policy": self.time, "critic": self.time + 1},
            action.sum(1),
            over & False,
            over,
            info,
        )


def token_sum(completion_ids):
    return sum(completion_ids)


class Parrot:
    def step(self, text):
        return f" {text} j", len(text), False


def language_files():
    from llm_models import save_tiny

    save_tiny("tiny")
    save_tiny("hybrid", "convolution")
    with Path("prompts.csv").open("w") as file:
        csv.writer(file).writerows([["prompt"], ["a b"], ["c"], ["d e f"], ["g"]])


def dataset():
    explorer = {"frames": 32, "learner": {"learning_starts": 99}, "saver": {"name": "buffer"}}
    rl_train.train(merged(RECIPES["sac"], explorer), out="dataset", quiet=True)


def prepare(name):
    """The recipe, with the files that it reads written to the current folder."""
    if name.startswith("language"):
        language_files()
    elif name in ("cql", "iql", "bc"):
        dataset()
    elif name == "distill":
        rl_train.train(merged(RECIPES["recurrent"], {"frames": 1}), out="teacher", quiet=True)
    return (RECIPES | TEAM_RECIPES)[name]


gymnasium.register("Parts-v0", Parts, disable_env_checker=True)
_SMALL = {"frames": 10**6, "compile": False, "env": {"num_envs": 2}, "module": {"hidden": [4]}}
_SMALL["optimizer"] = {"schedule": "constant"}  # so that an extended run equals a longer one
_ON = merged(_SMALL, {"collector": {"steps": 4}, "learner": {"epochs": 1, "minibatch_size": 4}})
_OFF = merged(
    _SMALL,
    {
        "collector": {"steps": 4},
        "buffer": {"batch_size": 4},
        "storage": {"max_size": 40},
        "learner": {"updates_per_frame": 0.25},
    },
)
_CARTPOLE = {"env": {"id": "CartPole-v1", "max_episode_steps": 5}}
_PENDULUM = {"env": {"id": "Pendulum-v1", "max_episode_steps": 5}}
_AT_ONCE = {"module": {"init_random_frames": 8}, "learner": {"learning_starts": 0}}
_EPISODES = {"collector": {"name": "episodes", "steps": 6}, "learner": {"minibatch_size": None}}
_TENSOR = {"env": {"name": "tensor"}}
_NORMALISED = {"module": {"normalize_observations": True}}
_VMAS = {"env": {"name": "vmas", "scenario": "balance", "n_agents": 2, "max_steps": 3}}
_PPO, _DQN = merged(_ON, _CARTPOLE), merged(_OFF, _CARTPOLE, _AT_ONCE, {"loss": {"name": "dqn"}})
_LANGUAGE = {
    "frames": 10**6,
    "env": {
        "name": "prompts",
        "prompts": "prompts.csv",
        "reward": "device_recipes:token_sum",
        "num_envs": 2,
        "max_new_tokens": 3,
        "holdout": 0.0,
    },
    "module": {"model": "tiny"},
    "collector": {"samples": 3},
    "learner": {"learning_rate": 1e-2},
}


def _continuous(loss, *changes):
    return merged(_OFF, _PENDULUM, _AT_ONCE, {"loss": {"name": loss}}, *changes)


def _offline(loss):
    parts = {"loss": {"name": loss}, "learner": {"dataset": "dataset"}}
    return merged(_OFF, _PENDULUM, _NORMALISED, parts)


RECIPES = {
    "ppo": _PPO,
    "continuous, normalised": merged(
        _ON,
        _PENDULUM,
        _NORMALISED,
        {"module": {"distribution": "tanh-normal"}, "loss": {"name": "ppo-kl"}},
        {"learner": {"reward_scale": "running", "target_kl": 1.0}},
    ),
    "masked, in micro-batches": merged(
        _ON, {"env": {"id": "masked:InInfo"}, "learner": {"micro_batch_size": 2}}
    ),
    "dict": merged(_ON, {"env": {"id": "Parts-v0"}}),
    "float64": merged(_ON, {"env": {"name": "device_recipes:InFloat64"}}),
    "image, transformed": merged(
        _ON,
        {"env": {"id": "toys:Spot"}},
        {"env": {"transforms": [{"name": "grayscale"}, {"name": "frame-stack", "N": 2}]}},
    ),
    "recurrent": merged(_PPO, {"module": {"name": "recurrent", "state_size": 4}}),
    "lstm": merged(
        _PPO, {"module": {"name": "recurrent", "memory": "lstm", "state_size": 4, "norm": "layer"}}
    ),
    "a2c, rmsprop": merged(
        _PPO, _EPISODES, {"loss": {"name": "a2c"}, "optimizer": {"name": "torch.optim:RMSprop"}}
    ),
    "reinforce": merged(_PPO, _EPISODES, {"loss": {"name": "reinforce"}}),
    "grpo": merged(_ON, _PENDULUM, _EPISODES, {"loss": {"name": "grpo"}}),
    "tensor": merged(_ON, _PENDULUM, _TENSOR),
    "tensor, transformed": merged(
        _PPO,
        _TENSOR,
        {"env": {"transforms": [{"name": "frame-stack", "N": 2}, {"name": "reward-sum"}]}},
    ),
    "infos, schedules": merged(
        _ON,
        {"env": {"name": "tensor", "id": "levels:LevelTask", "info_keys": ["time"]}},
        {"eval_env": {"level": 2.0}, "schedule": {"env.level": {"start": 1.0, "end": 9.0}}},
    ),
    "batched, adaptive": merged(
        _ON,
        {
            "env": {"name": "batched", "id": "device_recipes:Batched"},
            "learner": {"desired_kl": 0.01},
        },
    ),
    "distill": merged(_PPO, {"loss": {"name": "distill", "teacher": "teacher"}}),
    "env workers": merged(_PPO, _TENSOR, {"env": {"num_workers": 2}}),
    "sync": merged(_PPO, {"collector": {"name": "sync"}}),
    "async": merged(_PPO, {"collector": {"name": "async"}}),
    "dqn": _DQN,
    "pixels": merged(
        _DQN,
        {"env": {"id": "toys:Drift", "transforms": [{"name": "frame-stack", "N": 3}]}},
        {"module": {"dueling": True}, "learner": {"n_steps": 2}},
    ),
    "hindsight": merged(
        _DQN,
        {"env": {"id": "goal_envs:Ending", "info_keys": ["effort"]}},
        {"buffer": {"name": "hindsight"}, "learner": {"n_steps": 2}},
    ),
    "sac on choices": merged(_DQN, {"env": {"id": "masked:InInfo"}, "loss": {"name": "sac"}}),
    "distributional, gru": merged(
        _DQN,
        {"loss": {"name": "distributional-dqn"}, "learner": {"sequence_length": 2, "burn_in": 1}},
        {"module": {"memory": "gru", "state_size": 4, "num_atoms": 5, "dueling": True}},
    ),
    "prioritised, n-step": merged(
        _DQN, {"sampler": {"name": "prioritized"}, "learner": {"n_steps": 2}}
    ),
    "slices, in a list": merged(
        _DQN, {"sampler": {"name": "slice", "slice_len": 2}, "storage": {"name": "list"}}
    ),
    "ddpg, on the disk": _continuous("ddpg", {"storage": {"name": "memmap"}}),
    "td3": _continuous("td3", _NORMALISED),
    "sac": _continuous("sac"),
    "redq, kept on the cpu": _continuous("redq", {"storage": {"device": "cpu"}}),
    "tqc, own critic": _continuous("tqc", {"module": {"critic": "policies:OwnCritic"}}),
    "crossq": _continuous("crossq", {"module": {"critic_hidden": [6]}}),
    "flash-sac": _continuous("flash-sac", {"module": {"critic_hidden": [4, 6, 4]}}),
    "pqn": merged(_ON, {"env": {"id": "masked:InInfo"}, "loss": {"name": "pqn"}}),
    "cql": _offline("cql"),
    "iql": _offline("iql"),
    "bc": _offline("bc"),
    "vmas": merged(_ON, _VMAS, {"module": {"centralized_critic": True}}),
    "pettingzoo": merged(
        _ON,
        _NORMALISED,
        {"env": {"name": "pettingzoo", "id": "toy_teams:Skirmish"}},
        {"module": {"share_params": False}},
    ),
    "language, grpo, lora": merged(
        _LANGUAGE, {"module": {"lora_rank": 2}, "loss": {"kl_to_ref_coeff": 0.1}}
    ),
    "language, turns, hybrid": merged(
        _LANGUAGE,
        {
            "env": {"environment": Parrot, "max_turns": 2},
            "module": {"model": "hybrid", "token_budget": 8},
        },
    ),
    "language, supervised, checkpointed": merged(
        _LANGUAGE,
        {
            "env": {"name": "demonstrations", "prompts": [{"prompt": "a b", "completion": "c d"}]},
            "module": {"activation_checkpointing": True},
        },
    )
    | {"collector": {}},
    "language, dpo": merged(
        _LANGUAGE,
        {"env": {"name": "preferences", "prompts": [{"chosen": "a b", "rejected": "a c"}]}},
    )
    | {"collector": {}},
    "language, distilled, top-p": merged(
        _LANGUAGE, {"module": {"top_p": 0.9}, "loss": {"name": "gkd", "teacher_model": "hybrid"}}
    ),
    "language, agent": merged(
        _LANGUAGE,
        {
            "env": {"agent": "llm_agents:chat_twice"},
            "module": {"chat_template": "{% for m in messages %}{{ m.content }} j {% endfor %}"},
        },
    ),
    "language, ppo, bfloat16": merged(
        _LANGUAGE, {"module": {"dtype": "bfloat16"}, "loss": {"name": "ppo-clip"}}
    ),
}

_SKIRMISH = {"env": {"name": "toy_teams:SavedSkirmish"}}
_TWO_SIDES = {"red": ["red_0", "red_1", "red_2"], "blue": ["blue"]}
_ACROSS = {"env": {"sides": {"red": ["red_0", "blue"], "blue": ["red_1", "red_2"]}}}
_NO_STATE = {"env": {"has_state": False}}
_GRU = {"module": {"memory": "gru", "state_size": 4}}


def _team(loss, *changes):
    actions = "discrete" if loss in ("dqn", "distributional-dqn", "vdn", "qmix") else "continuous"
    sides = {"sides": _TWO_SIDES} if loss in ("vdn", "qmix") else {}
    own = {"loss": {"name": loss}, "env": {"actions": actions, **sides}}
    return merged(_OFF, _SKIRMISH, _AT_ONCE, own, *changes)


_SEQUENCES = {"learner": {"sequence_length": 2, "burn_in": 1}}
TEAM_RECIPES = {
    "independent dqn": _team("dqn", {"module": {"share_params": False}}),
    "independent ddpg": _team("ddpg", {"module": {"agent_id": True}}),
    "independent td3": _team("td3", {"module": {"share_params": False}}),
    "independent sac": _team("sac", {"env": {"transforms": ["common-reward"]}}),
    "independent distributional": _team("distributional-dqn", {"module": {"dueling": True}}),
    "independent tqc": _team("tqc", {"module": {"share_params": False, "norm": "layer"}}),
    "independent pqn": merged(_ON, _SKIRMISH, {"loss": {"name": "pqn"}}),
    "mappo, lstm": merged(
        _ON,
        _SKIRMISH,
        {"module": {"memory": "lstm", "state_size": 4, "share_params": False}},
        {"module": {"norm": "layer", "critic_hidden": [3, 5], "activation": "torch.nn:Mish"}},
    ),
    "vdn": _team("vdn", {"sampler": {"name": "prioritized"}}),
    "qmix, gru": _team("qmix", _GRU, _SEQUENCES, _NORMALISED),
    "qmix, sides across teams": _team(
        "qmix", _ACROSS, _NO_STATE, {"learner": {"n_steps": 2, "reward_scale": "running"}}
    ),
    "masac, choices": _team("masac", _NO_STATE, _NORMALISED, {"env": {"actions": "discrete"}}),
    "maddpg, choices": _team("maddpg", _ACROSS, {"env": {"actions": "discrete"}}),
    "mappo, tensor": merged(
        _ON,
        _NORMALISED,
        {"env": {"name": "tensor-team", "id": "simple_tag_v4", "max_cycles": 3}},
        {"env": {"return_state": False, "sides": {"all": ["adversary_0", "agent_0"]}}},
        {"env": {"num_adversaries": 1}},
    ),
    "self-play, tensor": merged(
        _ON,
        {"env": {"name": "tensor-team", "id": "connect_four_v3"}},
        {"collector": {"name": "self-play", "fixed_opponents": ["random"]}},
    ),
    "maddpg": _team("maddpg", {"module": {"share_params": False}}),
    "masac": _team("masac"),
    "mappo, gru, attention": merged(
        _ON, _SKIRMISH, _GRU, {"module": {"critic": "attention", "normalize_values": True}}
    ),
    "self-play, gru": merged(
        _ON, _SKIRMISH, _GRU, {"collector": {"name": "self-play"}, "opponents": {"interval": 1}}
    ),
    "frozen": merged(_ON, _SKIRMISH, {"teams": {"red": {"frozen": True}}}),
}
RECIPES |= {
    name: TEAM_RECIPES[name]
    for name in ("qmix, gru", "masac", "mappo, gru, attention", "self-play, gru")
}
