"""Build the parts yourself, and let a trainer add returns, evaluation and checkpoints."""

import torch

import rl_train
from rl_core.nn import ActorCritic
from rl_envs import GymEnv
from rl_objectives import GAE, ClipPPOLoss

if __name__ == "__main__":
    torch.manual_seed(0)
    env = GymEnv("CartPole-v1", num_envs=8)
    module = ActorCritic(env.observation_spec, env.action_spec)
    loss = ClipPPOLoss(module.actor_network, module.critic_network, normalize_advantage=True)
    estimator = GAE(value_network=module.critic_network)
    parts = {
        "collector": rl_train.Collector(env, module, steps=128),
        "learner": rl_train.OnPolicyLearner(loss, estimator, reward_scale="running"),
    }

    with rl_train.Trainer({"frames": 15_000, "eval_frames": 5_000, **parts}) as trainer:
        while not trainer.done:
            metrics = trainer.step()
            if "eval/return_mean" in metrics:
                print(f"{metrics['frames']:,} frames: {metrics['eval/return_mean']:.0f}")
    print(rl_train.evaluate(trainer.run, checkpoint="best", episodes=10))
