"""Supervised fine-tuning: an env of written episodes, and a collector that reads them out."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase

from rl_core import Env, UsageError, checked
from rl_core.batch import to_device
from rl_envs_llm._finetune import memory
from rl_envs_llm._finetune.batches import to_batch
from rl_envs_llm._finetune.prompt_env import PromptEnv
from rl_envs_llm._finetune.prompt_files import Prompt, PromptSource, read_prompts, to_prompt
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._model.tree import Tree
from rl_envs_llm._turns.episode import Episode


class DemonstrationEnv(PromptEnv):
    """Prompts with the completions to imitate. Only the model's turns are trained on.

    A row has `prompt` and `completion`, each a string or a list of messages; or `messages`, a whole
    conversation. They become the tokens that the env `prompts` would see had the model said them.
    Evaluation gives their `loss`; and if there is a reward or an environment, the model's returns.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        **PromptEnv.recipe_defaults,
        "collector": {"name": "demonstrations"},
        "loss": {"name": "sft"},
        "estimator": {"name": "identity"},
    }
    _needs_reward = False

    def evaluate(
        self, module: CausalLM, *, episodes: int | None, samples: int | None, max_steps: int
    ) -> dict[str, float] | None:
        """The mean negative log-likelihood of a token of the model's turns, and any returns."""
        count, total, tokens = min(episodes or self._count, self._count), 0.0, 0
        for start in range(0, count, self.num_envs):
            rows = range(start, min(start + self.num_envs, count))
            batch = self._batch([self._demonstration(row) for row in rows], module)
            with torch.no_grad():
                total -= float(module.get_dist(batch).log_prob(batch["action"]).sum())
            tokens += int(batch["acted"].sum())
        result = {"loss": total / tokens, "episodes": count}
        if self._is_rewarded:
            asked = {"episodes": episodes, "samples": samples, "max_steps": max_steps}
            return result | (super().evaluate(module, **asked) or {})  # type: ignore[arg-type]
        if samples:
            raise UsageError("pass@k needs a reward, and this env has none")
        return result

    def _read(self, source: PromptSource, column: str) -> list[Prompt]:
        return [_parted(row) for row in read_prompts(source, column, otherwise="messages")]

    def _prepare(self, module: CausalLM) -> None:
        self._longest = 0
        for row, prompt in enumerate(self._task.prompts):
            episode = self._demonstration(row)
            self._longest = max(self._longest, length := len(episode.prompt) + len(episode.tokens))
            if module.context_length and length > module.context_length:
                raise UsageError(
                    f"{prompt.place} has {length:,} tokens, which is past the model's context of "
                    f"{module.context_length:,}; shorten it"
                )

    def _demonstration(self, row: int) -> Episode:
        prompt, chat = self._task.prompts[row], self._task.chat
        episode = Episode(self._task.tokens[row].tolist(), row, terminated=True)
        for is_ours, group in itertools.groupby(
            prompt.columns["completion"], lambda message: message["role"] == "assistant"
        ):
            messages = list(group)
            if is_ours and messages[1:]:
                raise UsageError(f"{prompt.place} has two assistant's messages in a row")
            if is_ours:
                tokens = chat.turn(messages[0], prompt.place)
            else:
                tokens = chat.reply(messages, episode.tokens[-1])
            for token in tokens:
                episode.add(token, 0.0, 0.0, acted=is_ours)
        return episode

    def _batch(self, episodes: list[Episode], module: CausalLM) -> TensorDictBase:
        batch = to_batch(episodes, torch.arange(len(episodes)), self._pad)
        return to_device(batch.exclude(("next", "reward")), module._backbone.device)


class DemonstrationCollector:
    """Yields the rows of the env `demonstrations`, laid out as completions are but with no reward.

    Args:
        env: The env `demonstrations`.
        module: The module `causal-lm`.
    """

    @checked
    def __init__(self, env: Env, module: CausalLM) -> None:
        if not isinstance(env, DemonstrationEnv):
            raise UsageError("the collector 'demonstrations' needs the env 'demonstrations'")
        self.env, self.module = env, module
        self._distinct = self._computed = 0
        sizes = memory.Sizes(env.num_envs, 1, env._longest, 0, sampled_rows=0, reference=False)
        self.notices = [memory.check(module, sizes)]

    @property
    def metrics(self) -> dict[str, float]:
        computed = self.module._backbone.tokens_computed - self._computed
        return {"tokens_distinct": self._distinct, "tokens_computed": computed}

    def __iter__(self) -> Iterator[TensorDictBase]:
        while True:
            rows = self.env.reset()["prompt_index"].flatten().tolist()
            episodes = [self.env._demonstration(row) for row in rows]
            self._distinct = len(Tree([x.prompt + x.tokens[:-1] for x in episodes]))
            self._computed = self.module._backbone.tokens_computed
            yield self.env._batch(episodes, self.module)


def _parted(row: Prompt) -> Prompt:
    """With a `completion` that is a list of messages, from the model's first turn to its last."""
    content, completion = row.content, row.columns.get("completion")
    if completion is None and isinstance(content, list):
        first = next((i for i, x in enumerate(content) if i and x["role"] == "assistant"), None)
        content, completion = content[:first], first and content[first:]
    if not completion:
        raise UsageError(f"{row.place} has no `completion`, and no assistant's message to learn")
    if isinstance(content, list) and content[-1]["role"] == "assistant":
        raise UsageError(f"the prompt in {row.place} ends in a turn that belongs in `completion`")
    completion = to_prompt({"completion": completion}, "completion", row.place).content
    if isinstance(completion, str):
        completion = [{"role": "assistant", "content": completion}]
    ours = [i for i, message in enumerate(completion) if message["role"] == "assistant"]
    if ours[:1] != [0]:
        raise UsageError(f"the completion in {row.place} must start with an assistant's message")
    return Prompt(content, {**row.columns, "completion": completion[: ours[-1] + 1]}, row.place)
