"""Checks for plugin authors' tests. Each raises an `AssertionError` that says what to mend."""

from rl_core.testing._env import check_env
from rl_core.testing._loss import check_loss, example_batch
from rl_core.testing._module import check_module
from rl_core.testing._teams import ExampleTeams

__all__ = ["ExampleTeams", "check_env", "check_loss", "check_module", "example_batch"]
