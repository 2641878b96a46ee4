"""Networks, action distributions, and an actor-critic sized from an env's specs."""

from rl_core._stock import is_unmodified, runs_eagerly
from rl_core.nn._actor_critic import Actor, ActorCritic, Critic
from rl_core.nn._distributions import (
    ActionDistribution,
    IndependentNormal,
    MaskedCategorical,
    TanhNormal,
)
from rl_core.nn._encoder import ObservationEncoder, RunningMoments
from rl_core.nn._extractor import Encoder
from rl_core.nn._heads import ActionHead
from rl_core.nn._layers import MLP, ConvNet, activation, init_orthogonal
from rl_core.nn._others import OthersEncoder
from rl_core.nn._recurrent import Memory, RecurrentActor, RecurrentActorCritic
from rl_core.nn._statistics import update_statistics
from rl_core.nn._teams import TeamNetworks

__all__ = [
    "MLP",
    "ActionDistribution",
    "ActionHead",
    "Actor",
    "ActorCritic",
    "ConvNet",
    "Critic",
    "Encoder",
    "IndependentNormal",
    "MaskedCategorical",
    "Memory",
    "ObservationEncoder",
    "OthersEncoder",
    "RecurrentActor",
    "RecurrentActorCritic",
    "RunningMoments",
    "TanhNormal",
    "TeamNetworks",
    "activation",
    "init_orthogonal",
    "is_unmodified",
    "runs_eagerly",
    "update_statistics",
]
