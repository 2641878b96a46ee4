"""Collectors, which act in envs and yield batches, and the returns of their episodes."""
