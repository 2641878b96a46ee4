"""Benchmarks of rl-core against its peers. Its interface is the `rl-core bench` command."""
