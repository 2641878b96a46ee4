"""What `check-plugin` needs of an env, so that it can run where no simulator is installed."""

from rl_core import Bounded, Categorical, Composite, Spec, Unbounded


class Specs:
    observation_spec = Composite(observation=Unbounded(4))
    action_spec: Spec = Bounded(-2, 3, 2)
    groups: tuple[str | tuple[()], ...] = ((),)

    def close(self) -> None:
        """There is nothing to release."""


class TeamSpecs(Specs):
    observation_spec = Composite(agents=Specs.observation_spec.batched(2), state=Unbounded(3))
    groups = ("agents",)

    def __init__(self, discrete: bool) -> None:
        action = Categorical(3) if discrete else Specs.action_spec
        self.action_spec = Composite(agents=Composite(action=action).batched(2))
