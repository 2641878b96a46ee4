"""One episode, as it is played."""

from dataclasses import dataclass, field
from typing import Any

from rl_envs_llm._turns.chat import Message


@dataclass
class Episode:
    """A prompt and the steps after it. The lists of steps have an entry for each of `tokens`."""

    prompt: list[int]
    prompt_index: int = 0
    place: str = ""
    environment: Any = None
    content: Any = None
    """The prompt as text or messages, if the environment has added to it."""
    tokens: list[int] = field(default_factory=list)
    acted: list[bool] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    turns: list[Message] = field(default_factory=list)
    """The model's turns and the replies."""
    turn_start: int = 0
    """Where in `tokens` the latest turn starts."""
    text: str = ""
    """That of the latest turn, with no special token."""
    turn_count: int = 0
    cut_turns: int = 0
    tool_calls: int = 0
    tool_errors: int = 0
    terminated: bool = False
    cut: bool = False
    """Whether a limit on tokens or turns ended it."""
    scored: bool = True
    """False if no reward applies to it."""

    @property
    def done(self) -> bool:
        return self.terminated or self.cut

    @property
    def turn(self) -> list[int]:
        return self.tokens[self.turn_start :]

    def add(self, token: int, log_prob: float, value: float, *, acted: bool = True) -> None:
        self.tokens.append(token)
        self.acted.append(acted)
        self.log_probs.append(log_prob)
        self.values.append(value)
        self.rewards.append(0.0)
