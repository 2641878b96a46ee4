"""Other processes: workers that hold envs, and the ranks of a `torchrun`."""
