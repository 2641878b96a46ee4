"""The hashing env, in which every chain of tokens has an id, and the rewards of chains."""

import lazy_loader

# Pickles from version 0.1.0 look for these classes here.
__getattr__, _, _ = lazy_loader.attach(
    __name__, submod_attrs={"hashing_env": ["LLMHashingEnv", "_Growing"]}
)
