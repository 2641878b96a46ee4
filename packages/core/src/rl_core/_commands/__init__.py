"""The core's own commands, which work with no plugin installed."""
