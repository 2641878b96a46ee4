"""Sweeps: many runs of a recipe, over settings and seeds."""
