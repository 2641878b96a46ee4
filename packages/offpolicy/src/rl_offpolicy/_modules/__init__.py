"""Policies that explore, and the networks that they are made of."""
