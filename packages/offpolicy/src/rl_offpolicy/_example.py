"""What `check-plugin` needs of an env, so that it can run where no simulator is installed."""

from rl_core import Bounded, Composite, Unbounded


class Specs:
    observation_spec = Composite(observation=Unbounded(4))
    action_spec = Bounded(-2, 3, 2)
    groups = ((),)

    def close(self) -> None:
        """There is nothing to release."""
