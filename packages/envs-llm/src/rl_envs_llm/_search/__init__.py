"""Searching a language model's tree of continuations."""
