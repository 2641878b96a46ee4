"""A turn-based PettingZoo env, seen as a parallel one."""

from collections.abc import Mapping
from typing import Any


class Turns:
    """Each step is one player's move. The others wait, but they observe it and may be paid."""

    def __init__(self, aec_env: Any) -> None:
        self.aec_env = aec_env

    def __getattr__(self, name: str) -> Any:
        """The agents, the spaces, the state and rendering are the env's own."""
        if name == "aec_env":  # it is being unpickled
            raise AttributeError(name)
        return getattr(self.aec_env, name)

    def reset(self, seed: int | None = None) -> tuple[dict[Any, Any], dict[Any, Any]]:
        self.aec_env.reset(seed=seed)
        return self._observations(), dict(self.aec_env.infos)

    def step(self, actions: Mapping[Any, Any]) -> tuple[dict[Any, Any], ...]:
        env = self.aec_env
        env.step(actions[env.agent_selection])
        observations = self._observations()
        rewards, terminations, truncations, infos = map(
            dict, (env.rewards, env.terminations, env.truncations, env.infos)
        )
        if self._is_over():
            while self._is_over():  # a player whose game is over takes one more turn, to leave
                env.step(None)
            observations |= self._observations()  # which may show whose turn it now is
            infos |= env.infos
        return observations, rewards, terminations, truncations, infos

    def _observations(self) -> dict[Any, Any]:
        return {agent: self.aec_env.observe(agent) for agent in self.aec_env.agents}

    def _is_over(self) -> bool:
        env = self.aec_env
        agent = env.agent_selection
        return agent in env.agents and bool(env.terminations[agent] or env.truncations[agent])
