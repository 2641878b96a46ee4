"""The hashing env, in which every chain of tokens has an id, and the rewards of chains."""
