"""Gymnasium's envs, behind the env protocol."""
