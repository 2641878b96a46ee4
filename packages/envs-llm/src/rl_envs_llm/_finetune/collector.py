"""Collecting groups of completions."""

import logging
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import Env, Loss, UsageError, checked, optional
from rl_core.batch import to_device
from rl_envs_llm._finetune import memory, summary
from rl_envs_llm._finetune.batches import to_batch
from rl_envs_llm._finetune.prompt_env import PromptEnv, overridden
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._model.tree import Tree

log = logging.getLogger("rl_envs_llm")
MAX_STEPS = 10**8  # in a batch


class CompletionCollector:
    """Yields batches of `[prompts * samples]` rows, each a prompt and one episode after it.

    The prompt is in `observation` and `attention_mask`, and the episode is `action`, of shape
    `[rows, time]`, with `acted` false for the tokens of replies. Nothing follows an episode, even
    one that was cut, so the value after it is 0.

    Args:
        env: The env `prompts`.
        module: The module `causal-lm`.
        samples: How many completions of each prompt make a group.
        micro_batch_size: The most completions to generate at once, to bound memory.
        mask_truncated_completions: Do not train on an episode that a limit has cut. Its reward
            still counts in its group's baseline.
        kl_penalty: Take this times `action_log_prob - ref_log_prob` from each token's reward, as
            PPO and RLOO do to stay near the first model. Reported returns stay raw.
        loss: If it has a `kl_to_ref_coeff`, batches get the `ref_log_prob` of the model as it is
            now, from a frozen copy of the weights that train.
        seed: Seeds the sampling.
        rank: Gives each process of a run its own samples.
    """

    @checked
    def __init__(
        self,
        env: Env,
        module: CausalLM,
        *,
        samples: Annotated[int, Interval(ge=1, le=4096)] = 8,
        micro_batch_size: Annotated[int, Interval(ge=1, le=10**8)] | None = None,
        mask_truncated_completions: bool = False,
        kl_penalty: Annotated[float, Interval(ge=0, le=1e6)] = 0.0,
        loss: Loss | None = None,
        seed: int = 0,
        rank: int = 0,
    ) -> None:
        if not isinstance(env, PromptEnv) or not isinstance(module, CausalLM):
            raise UsageError("completions need the env 'prompts' and the module 'causal-lm'")
        if env.num_envs * samples * env._most_sampled > MAX_STEPS:
            raise UsageError(
                f"{env.num_envs:,} prompts with {samples:,} completions of {env._most_sampled:,} "
                f"tokens are past the limit of {MAX_STEPS:,} tokens in a batch"
            )
        if samples < (least := optional.Loss(loss).min_group_size):
            raise UsageError(
                f"samples must be at least {least}: this loss compares those of a group"
            )
        for method in overridden(env, module):
            log.warning(
                "%s does not act in training: the collector 'completions' generates whole "
                "completions, and does not call it",
                method,
            )
        self.env, self.module, self.samples = env, module, samples
        self.micro_batch_size, self.kl_penalty = micro_batch_size, kl_penalty
        self.mask_truncated_completions = mask_truncated_completions
        needs_reference = kl_penalty or optional.Loss(loss).kl_to_ref_coeff
        rows = min(micro_batch_size or MAX_STEPS, env.num_envs * samples)
        lengths = (env._longest, min(env._most_sampled, module.context_length or MAX_STEPS))
        sizes = memory.Sizes(env.num_envs, samples, *lengths, rows, bool(needs_reference))
        self.notices = [memory.check(module, sizes)]
        self._reference = module._reference() if needs_reference else None
        mixed = np.random.SeedSequence([seed, rank, *b"completions"]).generate_state(1)
        self._generator = torch.Generator().manual_seed(int(mixed[0]))
        self._episodes = self._computed = 0
        self._metrics: dict[str, float] = {}
        self.examples: list[dict[str, Any]] = []

    @property
    def metrics(self) -> dict[str, float]:
        """Those of the latest batch. `tokens_computed` counts what the model has done since."""
        since = self.module._backbone.tokens_computed - self._computed
        return {**self._metrics, "tokens_computed": since, **(self.module._gaps or {})}

    def state_dict(self) -> dict[str, Any]:
        return {"generator": self._generator.get_state(), "episodes": self._episodes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._generator.set_state(state["generator"].cpu())
        self._episodes = int(state["episodes"])

    def __iter__(self) -> Iterator[TensorDictBase]:
        while True:
            with torch.no_grad():
                batch = self._collect()
            yield batch

    def _noise(self, rows: int, steps: int) -> Tensor:
        """The uniform number that picks each token of each episode."""
        return torch.rand(steps, rows, generator=self._generator).T

    def _collect(self) -> TensorDictBase:
        """The episodes are played on the CPU, and the finished batch goes to the model's device."""
        env, backbone = self.env, self.module._backbone
        before, prompts = backbone.tokens_computed, env.reset()
        noise = self._noise(len(prompts) * self.samples, env._most_sampled)
        episodes, logged = env._play(
            self.module, prompts, self.samples, noise, self.micro_batch_size
        )
        groups = summary.group_returns(episodes, self.samples)
        self.examples = summary.examples(episodes, self.samples, env.tokenizer)
        self._metrics = {
            **summary.metrics(episodes, logged, turns=env._rules.has_replies),
            "equal_groups_fraction": float(np.mean([len({*x}) < 2 for x in groups])),
            "tokens_distinct": len(Tree([x.prompt + x.tokens[:-1] for x in episodes])),
            "tokens_computed_sampling": backbone.tokens_computed - before,
        }

        batch = to_batch(episodes, torch.arange(len(episodes)) // self.samples, env._pad)
        if self.mask_truncated_completions:
            batch["acted"] &= ~batch["next", "truncated"].any(1, keepdim=True)
            if not (self._episodes or batch["acted"].any()):
                log.warning("every completion was cut, and is left out; raise env.max_new_tokens")
        ids = self._episodes + torch.arange(len(episodes))
        batch["collector", "traj_ids"] = ids.unsqueeze(1).expand_as(batch["action"])
        self._episodes += len(episodes)
        batch = to_device(batch, backbone.device)
        if self._reference is not None:
            batch["ref_log_prob"], computed = self._reference(batch)
            self._metrics["tokens_computed_reference"] = computed
        if self.kl_penalty:
            self._penalise(batch)
        self.module._gaps, self._computed = {}, backbone.tokens_computed
        return batch

    def _penalise(self, batch: TensorDictBase) -> None:
        if self._reference is None:
            raise UsageError("kl_penalty was 0 at the start, so the first model was not kept")
        log_ratio = (batch["action_log_prob"] - batch["ref_log_prob"]).unsqueeze(-1)
        log_ratio = log_ratio.where(batch["acted"], 0)
        batch["next", "raw_reward"] = batch["next", "reward"]
        batch["next", "reward"] = batch["next", "reward"] - self.kl_penalty * log_ratio
        self._metrics["kl_to_ref"] = float(log_ratio.sum() / batch["acted"].sum().clamp(min=1))


class BranchingCollector(CompletionCollector):
    """Groups of completions that start alike and part on the way, so that each group is a tree.

    Each completion is still a sample of the policy. Those that share a start cost it once, and
    their advantages add up there to what that start was worth.

    Args:
        branch_at: After how many sampled tokens a chain forks; by default, half of
            `max_new_tokens`.
        branches: Into how many chains it forks each time. `samples` counts the final ones.
    """

    @checked
    def __init__(
        self,
        env: Env,
        module: CausalLM,
        *,
        branch_at: list[Annotated[int, Interval(ge=1)]] | None = None,
        branches: Annotated[int, Interval(ge=2, le=4096)] = 2,
        **options: Any,
    ) -> None:
        super().__init__(env, module, **options)
        self.branch_at = sorted(set(branch_at or [max(self.env.max_new_tokens // 2, 1)]))
        self.branches, leaves = branches, branches ** min(len(self.branch_at), 13)
        if self.branch_at[-1] >= self.env._most_sampled:
            raise UsageError(
                f"branch_at has {self.branch_at[-1]}, but an episode samples at most "
                f"{self.env._most_sampled} tokens"
            )
        if self.samples % leaves or self.samples == leaves:
            raise UsageError(
                f"each start forks into {leaves:,} completions, and a group needs two starts to "
                f"compare; so samples must be {2 * leaves:,}, {3 * leaves:,} and so on, "
                f"not {self.samples}"
            )

    def _noise(self, rows: int, steps: int) -> Tensor:
        """Until they fork, episodes draw the same numbers, and so the same tokens."""
        forks_left = (torch.arange(steps).unsqueeze(1) < torch.tensor(self.branch_at)).sum(1)
        together = self.branches**forks_left
        leaders = torch.arange(rows).unsqueeze(1) // together * together
        return super()._noise(rows, steps).gather(0, leaders)
