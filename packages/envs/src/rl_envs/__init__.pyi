from ._gym import GymWrapper as GymWrapper
from ._gym_make import GymEnv as GymEnv
