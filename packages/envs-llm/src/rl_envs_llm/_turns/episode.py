"""Calls, and the episodes that they make up."""

import math
from dataclasses import dataclass, field

from rl_envs_llm._model.turn_ends import Message


@dataclass
class Call:
    """The tokens that the model was shown, and those that it answered with.

    Attributes:
        context: What it was shown.
        tokens: What it sampled, through any token that ended its turn.
        log_probs: Those with which it sampled each; or None, if the tokens were written for it.
        values: The value head's estimate before each token, if that is known.
        text: The tokens as text, without special ones.
        truncated: Whether a limit on tokens ended it.
        reward: Paid at its last token.
        trained: If false, its tokens are in the batch but are not learnt from.
    """

    context: list[int]
    tokens: list[int]
    log_probs: list[float] | None = None
    values: list[float] | None = None
    text: str = ""
    truncated: bool = False
    reward: float = 0.0
    trained: bool = True


@dataclass
class Episode:
    """Calls that share a return. Their contexts may differ in any way.

    Attributes:
        calls: In the order in which they were made.
        reward: Paid after the last call, besides the calls' own. None means that no reward
            applies, which leaves the episode out of its group.
        group: Episodes with the same number are compared with each other.
        prompt_index: The row that it was played from.
        truncated: Whether a limit on tokens or turns ended it.
        turns: The messages after the prompt: the model's, and the replies.
        metrics: Numbers to log, each as its mean over the episodes that have it.
        error: Why it failed, if its environment or its agent raised an exception or timed out.
    """

    calls: list[Call]
    reward: float | None = 0.0
    group: int = 0
    prompt_index: int = 0
    truncated: bool = False
    turns: list[Message] = field(default_factory=list)
    metrics: dict[str, float] = field(default_factory=dict)
    error: str | None = None

    @property
    def total_reward(self) -> float:
        """The return: its own reward and those of its calls."""
        return math.fsum([self.reward or 0.0, *(call.reward for call in self.calls)])
