"""Stepping envs: one step to the next, whole rollouts, and several envs as one."""
