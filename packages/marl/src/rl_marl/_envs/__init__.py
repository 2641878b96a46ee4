"""Multi-agent simulators, behind the env protocol."""
