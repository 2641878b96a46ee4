"""Rewards: users' functions, reward models, and their weighted sum."""
