"""Envs that are pure torch functions of a state."""
