"""Gymnasium's envs, behind the env protocol."""

import lazy_loader

# Pickles from version 0.1.0 look for these classes here.
__getattr__, _, _ = lazy_loader.attach(__name__, submod_attrs={"adapter": ["GymWrapper"]})
