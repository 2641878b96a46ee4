"""Policies that explore, and the networks that they are made of."""

import lazy_loader

# Pickles from version 0.1.0 look for these classes here.
__getattr__, _, _ = lazy_loader.attach(
    __name__,
    submod_attrs={
        "policies": ["DeterministicActorCritic", "QValuePolicy", "StochasticActorCritic"]
    },
)
