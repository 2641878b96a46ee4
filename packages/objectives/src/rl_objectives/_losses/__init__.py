"""Policy-gradient losses. `terms` has the maths, and `base` what each does around its objective."""

import lazy_loader

# Pickles from version 0.1.0 look for these classes here.
__getattr__, _, _ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "a2c": ["A2CLoss", "ReinforceLoss"],
        "grpo": ["GRPOLoss"],
        "ppo": ["ClipPPOLoss", "KLPENPPOLoss", "PPOLoss"],
    },
)
