import torch

from first_env.env import Corridor
from rl_core import rollout
from rl_core.testing import check_env


def test_it_keeps_the_protocol():
    check_env(Corridor())


def test_walking_on_reaches_the_end():
    steps = rollout(Corridor(), 50, lambda td: td.set("action", torch.tensor(1)))
    assert steps["next", "terminated"][-1]
    assert steps["next", "reward"][-1] == 1
