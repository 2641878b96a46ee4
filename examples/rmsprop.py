"""Any optimiser of torch.optim, here with a higher rate for the critic.

It keeps the recipe's gradient clipping and schedule, the NaN guard, and all-reduce under torchrun.
"""

import torch

import rl_train

if __name__ == "__main__":
    changes = {
        "frames": 15_000,
        "optimizer": {
            "name": torch.optim.RMSprop,
            "alpha": 0.99,
            "eps": 1e-5,
            "schedule": "linear",
        },
        "learner.learning_rate": 7e-4,
        "learner.param_groups": {"critic_network": {"lr": 2e-3}},
    }
    run = rl_train.train("cartpole-ppo", overrides=changes)
    print(rl_train.evaluate(run, episodes=10))
