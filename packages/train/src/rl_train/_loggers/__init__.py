"""Loggers, each of which is a set of the hooks that any plugin has."""
