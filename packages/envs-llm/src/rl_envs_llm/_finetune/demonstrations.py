"""Envs whose episodes are written in the data: answers to imitate, or pairs of them to compare."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import UsageError, checked, refuse
from rl_envs_llm._finetune import layouts
from rl_envs_llm._finetune.batches import make_batch
from rl_envs_llm._finetune.prompt_env import PromptEnv
from rl_envs_llm._finetune.prompt_files import PromptSource
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._model.turn_ends import Message
from rl_envs_llm._turns.episode import Call, Episode
from rl_envs_llm._turns.messages import Prompt, is_trained


class WrittenEnv(PromptEnv):
    """An env in which each assistant's message is a call, whose context is all before it."""

    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        **PromptEnv.recipe_defaults,
        "collector": {"name": "demonstrations"},
        "estimator": {"name": "identity"},
    }

    def written(self, rows: Sequence[int]) -> list[Episode]:
        """The episode of each of these rows, in a group of its own."""
        return [
            Episode([*itertools.chain(*self._answers(self.prompts[row]))], None, group, row)
            for group, row in enumerate(rows)
        ]

    def batch(self, module: CausalLM, episodes: Sequence[Episode]) -> TensorDictBase:
        """The batch of some episodes that `written` gave."""
        return make_batch(module, episodes, rewarded=False)

    def evaluate(
        self, module: CausalLM, *, episodes: int | None, samples: int | None, max_steps: int
    ) -> dict[str, float] | None:
        """How likely the model finds the answers; and its returns, if there is a reward."""
        count = min(episodes or len(self.prompts), len(self.prompts))
        result = self._measure(self._scored(module, count)) | {"episodes": count}
        if self.is_rewarded or samples:
            played = super().evaluate(
                module, episodes=episodes, samples=samples, max_steps=max_steps
            )
            result |= played or {}
        return result

    def _measure(self, scored: Iterator[tuple[TensorDictBase, Tensor]]) -> dict[str, float]:
        """The mean negative log-likelihood of a token of the model's turns."""
        total, tokens = 0.0, 0
        for batch, log_prob in scored:
            total, tokens = total - float(log_prob.sum()), tokens + int(batch["acted"].sum())
        return {"loss": total / tokens}

    @torch.no_grad()
    def _scored(self, module: CausalLM, count: int) -> Iterator[tuple[TensorDictBase, Tensor]]:
        for start in range(0, count, self.num_envs):
            batch = self.batch(module, self.written(range(count)[start : start + self.num_envs]))
            yield batch, module.get_dist(batch).log_prob(batch["action"])

    def _length(self, prompt: Prompt) -> int:
        answers = self._answers(prompt)
        lengths = (len(call.context) + len(call.tokens) for calls in answers for call in calls)
        return max(lengths) if all(answers) else 0

    def _answers(self, prompt: Prompt) -> list[list[Call]]:
        return [[*self._calls(prompt, answer)] if answer else [] for answer in prompt.answers]

    def _calls(self, prompt: Prompt, answer: list[Message]) -> Iterator[Call]:
        chat, checked_up_to = self._chat, 0
        conversation = chat.open(prompt).then()
        if answer[1:] and not conversation.messages:
            raise UsageError(f"{prompt.place} has several turns, which need a chat template")
        for message in answer:
            if is_trained(message):
                if fault := chat.fault(conversation, checked_up_to, message):
                    refuse(fault)
                context, checked_up_to = chat.context(conversation), len(conversation.messages)
                yield Call(context, chat.turn(conversation, context, message))
            if message["role"] == "assistant":
                conversation = conversation.then(message)
            else:
                conversation = chat.replied(conversation, message)


class DemonstrationEnv(WrittenEnv):
    """Prompts with the answers to imitate. Only the assistant's turns are trained on.

    A row has `prompt` and `completion`, each a string or a list of messages; or `messages`, a whole
    conversation; or it is in ShareGPT's or Alpaca's layout. Evaluation gives the answers' `loss`.

    Args:
        completion_column: The column that holds the answer.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        **WrittenEnv.recipe_defaults,
        "loss": {"name": "sft"},
    }

    @checked
    def __init__(
        self, module: CausalLM, *, completion_column: str = "completion", **options: Any
    ) -> None:
        self._completion_column = completion_column
        super().__init__(module, **options)

    def _read(self, source: PromptSource, column: str) -> list[Prompt]:
        named = self._completion_column
        layout = functools.partial(layouts.as_demonstration, completion_column=named)
        return layouts.read_prompts(source, column, layout)


class PreferenceEnv(WrittenEnv):
    """Prompts with a `chosen` and a `rejected` answer, in any of TRL's layouts.

    A pair is one row of a batch, so nothing can split it: the chosen answer's calls, and then the
    rejected one's. The entry `chosen` marks the steps of the first. Evaluation gives the share of
    pairs whose chosen answer is the likelier, as `accuracy`, and the mean `margin` in nats.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        **WrittenEnv.recipe_defaults,
        "loss": {"name": "dpo"},
        "learner": {**PromptEnv.recipe_defaults["learner"], "learning_rate": 1e-6},
    }

    def batch(self, module: CausalLM, episodes: Sequence[Episode]) -> TensorDictBase:
        batch = super().batch(module, episodes)
        chosen = (self.prompts[episode.prompt_index].answers[0] for episode in episodes)
        counts = [[sum(map(is_trained, answer))] for answer in chosen]
        return batch.set("chosen", batch["call"] < torch.tensor(counts).to(batch["call"].device))

    def _read(self, source: PromptSource, column: str) -> list[Prompt]:
        return layouts.read_prompts(source, column, layouts.as_preference)

    def _measure(self, scored: Iterator[tuple[TensorDictBase, Tensor]]) -> dict[str, float]:
        margins = torch.cat([x.where(batch["chosen"], -x).sum(1) for batch, x in scored])
        return {"accuracy": float((margins > 0).float().mean()), "margin": float(margins.mean())}
