"""Stable-Baselines3's PPO with a recipe's settings, in its fastest form."""

from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import torch
from stable_baselines3 import PPO
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor, VecNormalize

Recipe = Mapping[str, Any]
_ACTIVATIONS = {"tanh": torch.nn.Tanh, "relu": torch.nn.ReLU}


def make_env(recipe: Recipe, count: int) -> Any:
    return DummyVecEnv([lambda: gymnasium.make(recipe["env"]["id"])] * count)


def make_ppo(recipe: Recipe, env: Any) -> Any:
    """The agent of a resolved recipe, with no argument checks and a fused optimiser."""
    module, loss, estimator, learner, optimizer = (
        recipe[table] for table in ("module", "loss", "estimator", "learner", "optimizer")
    )
    torch.distributions.Distribution.set_default_validate_args(False)
    scaled = learner["reward_scale"] == "running"
    if scaled or module["normalize_observations"]:
        env = VecNormalize(
            env,
            norm_obs=module["normalize_observations"],
            norm_reward=scaled,
            gamma=estimator["gamma"],
        )
    rate = learner["learning_rate"]
    return PPO(
        "MlpPolicy",
        env,
        learning_rate=(lambda left: rate * left) if optimizer["schedule"] == "linear" else rate,
        n_steps=recipe["collector"]["steps"],
        batch_size=learner["minibatch_size"],
        n_epochs=learner["epochs"],
        gamma=estimator["gamma"],
        gae_lambda=estimator["lmbda"],
        clip_range=loss["clip_epsilon"],
        normalize_advantage=loss["normalize_advantage"],
        ent_coef=loss["entropy_coeff"],
        # Its only distance is the square, which near zero is twice the smooth L1.
        vf_coef=loss["critic_coeff"] * (1 if loss["loss_critic_type"] == "l2" else 0.5),
        max_grad_norm=optimizer["max_grad_norm"],
        policy_kwargs={
            "net_arch": list(module["hidden"]),
            "activation_fn": _ACTIVATIONS[module["activation"]],
            "log_std_init": module["log_std_init"],
            "optimizer_kwargs": {"fused": True, "eps": optimizer["eps"]},
        },
        device="cpu",
        seed=recipe["seed"],
    )


def learn(recipe: Recipe, ended: Callable[[int, float], None], episodes: int) -> float:
    """Train, telling `ended` the frames and return of each episode; then the evaluation return."""
    model = make_ppo(recipe, VecMonitor(make_env(recipe, recipe["env"]["num_envs"])))

    def listen(variables: dict[str, Any], _: object) -> bool:
        for info in variables["infos"]:
            if "episode" in info:
                ended(model.num_timesteps, float(info["episode"]["r"]))
        return True

    model.learn(recipe["frames"], callback=listen)
    env: Any = VecMonitor(make_env(recipe, min(episodes, 10)))
    env.seed(10**6 + recipe["seed"])
    if (trained := model.get_vec_normalize_env()) and trained.norm_obs:
        env = VecNormalize(env, training=False, norm_reward=False)
        env.obs_rms = trained.obs_rms
    return float(evaluate_policy(model, env, episodes)[0])
