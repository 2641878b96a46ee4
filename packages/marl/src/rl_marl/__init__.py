"""Multi-agent networks and environments for rl-core."""

import lazy_loader

from rl_core import keep_old_paths

# The public names are listed in __init__.pyi and imported on first use, so that finding this
# package as a plugin does not import torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

keep_old_paths(
    __name__,
    {
        "_actor_critic": "_modules.actor_critic",
        "_base": "_networks.base",
        "_pettingzoo": "_envs.pettingzoo",
        "_pettingzoo_team": "_envs.pettingzoo_team",
        "_vmas": "_envs.vmas",
    },
)
