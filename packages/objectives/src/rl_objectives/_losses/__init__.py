"""Policy-gradient losses: `terms` has the maths, and `base` what every loss does around it."""

import lazy_loader

# Pickles from version 0.1.0 look for these classes here.
__getattr__, _, _ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "ppo": ["A2CLoss", "ClipPPOLoss", "GRPOLoss", "KLPENPPOLoss", "PPOLoss", "ReinforceLoss"]
    },
)
