"""Collectors, which turn episodes into batches: the model's own, or those written in the data."""

import dataclasses
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from annotated_types import Interval
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import Env, Loss, UsageError, checked, optional
from rl_envs_llm._finetune import memory, summary
from rl_envs_llm._finetune.batches import make_batch
from rl_envs_llm._finetune.demonstrations import PreferenceEnv, WrittenEnv
from rl_envs_llm._finetune.overlap import Overlap
from rl_envs_llm._finetune.prompt_env import PromptEnv, overridden
from rl_envs_llm._model import adapters
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._model.reference import Reference
from rl_envs_llm._model.tree import Tree
from rl_envs_llm._turns.episode import Episode
from rl_envs_llm._turns.sampler import Sampler

log = logging.getLogger("rl_envs_llm")
MAX_STEPS = 10**8  # in a batch


class _Collected(NamedTuple):
    """A batch's episodes and computed tokens, and the state of the draws that follow it."""

    episodes: list[Episode]
    computed: int
    drawn: int
    generator: Tensor


class _Collector:
    """Adds the reference model's log-probabilities and the counts of tokens to what it collects."""

    def __init__(
        self, env: PromptEnv, module: CausalLM, loss: Loss | None, sizes: memory.Sizes
    ) -> None:
        if module.backbone.is_quantized and not adapters.has_adapter(module.model):
            raise UsageError("a quantized model trains only an adapter; set module.lora_rank")
        in_keys = optional.Loss(loss).in_keys
        if in_keys is not None and ("chosen" in in_keys) != isinstance(env, PreferenceEnv):
            raise UsageError("the env 'preferences' and a loss on pairs, as 'dpo' is, go together")
        self.env, self.module = env, module
        held_out = f", and {env.held_out:,} held out" * bool(env.held_out)
        rows = f"Rows: {len(env.prompts):,} to train on{held_out}."
        self.notices = [rows, memory.check(module, sizes)]
        self._reference = Reference(module) if sizes.reference else None
        self._metrics: dict[str, float] = {}
        self._computed = 0

    @property
    def metrics(self) -> dict[str, float]:
        """The latest batch's metrics. `tokens_computed` counts the model's work since then."""
        since = self.module.backbone.tokens_computed - self._computed
        return {**self._metrics, "tokens_computed": since, **(self.module.gaps or {})}

    def __iter__(self) -> Iterator[TensorDictBase]:
        while True:
            with torch.no_grad():
                batch = self._next_batch()
            self._computed = self.module.backbone.tokens_computed
            yield batch

    def _next_batch(self) -> TensorDictBase:
        raise NotImplementedError

    def _complete(self, batch: TensorDictBase, episodes: Sequence[Episode]) -> TensorDictBase:
        calls = (call for episode in episodes for call in episode.calls)
        self._metrics["tokens_distinct"] = len(Tree([x.context + x.tokens[:-1] for x in calls]))
        if self._reference is not None:
            batch["ref_log_prob"], computed = self._reference.log_prob(batch)
            self._metrics["tokens_computed_reference"] = computed
        return batch


class DemonstrationCollector(_Collector):
    """Yields the rows of the env `demonstrations` or `preferences`, with no reward.

    Args:
        env: One of those.
        module: The module `causal-lm`.
        loss: If it has a `kl_to_ref_coeff`, as DPO does, batches get a `ref_log_prob`.
    """

    env: WrittenEnv

    @checked
    def __init__(self, env: Env, module: CausalLM, *, loss: Loss | None = None) -> None:
        if not isinstance(env, WrittenEnv):
            raise UsageError("this collector needs the env 'demonstrations' or 'preferences'")
        chains = env.num_envs * len(env.prompts[0].answers)
        reference = bool(optional.Loss(loss).kl_to_ref_coeff)
        super().__init__(env, module, loss, memory.Sizes(chains, 1, env.longest, 0, 0, reference))

    def _next_batch(self) -> TensorDictBase:
        episodes = self.env.written(self.env.reset()["prompt_index"].flatten().tolist())
        return self._complete(self.env.batch(self.module, episodes), episodes)


class CompletionCollector(_Collector):
    """Yields batches of `[prompts * samples]` rows, each an episode.

    To choose the episodes yourself, subclass it and override `collect`. The batch, the reference
    model, the metrics and the examples then follow from those that you return.

    Args:
        env: The env `prompts`.
        module: The module `causal-lm`.
        samples: How many completions of each prompt make a group.
        micro_batch_size: The most completions to generate at once, to bound memory.
        mask_truncated_completions: Do not train on a turn or an episode that a limit has cut. Its
            reward still counts in its group's baseline.
        kl_penalty: Take this times `action_log_prob - ref_log_prob` from each token's reward, as
            PPO and RLOO do to stay near the first model. Reported returns stay raw.
        max_resamples: Replace the groups whose returns are all equal by groups of new prompts, as
            DAPO does, up to so many times for a batch. They still count in the reported returns.
        max_staleness: Sample in a thread while the learner updates, up to so many batches ahead.
            The loss's ratio is then to the older weights that sampled.
        sampler: What generates the turns, such as a `sampler` component; by default, the module.
        loss: If it has a `kl_to_ref_coeff`, batches get the `ref_log_prob` of the model as it is
            now, from a frozen copy of the weights that train.
        seed: Seeds the sampling.
        rank: Gives each process of a run its own samples.
    """

    sampler: Sampler
    """What generates the turns. A subclass may replace it."""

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
        max_resamples: Annotated[int, Interval(ge=0, le=1000)] = 0,
        max_staleness: Annotated[int, Interval(ge=0, le=64)] = 0,
        sampler: Sampler | None = None,
        loss: Loss | None = None,
        seed: int = 0,
        rank: int = 0,
    ) -> None:
        if not isinstance(env, PromptEnv) or not isinstance(module, CausalLM):
            raise UsageError("completions need the env 'prompts' and the module 'causal-lm'")
        if env.num_envs * samples * env.most_sampled > MAX_STEPS:
            raise UsageError(
                f"{env.num_envs:,} prompts with {samples:,} completions of {env.most_sampled:,} "
                f"tokens are past the limit of {MAX_STEPS:,} tokens in a batch"
            )
        if samples < (least := optional.Loss(loss).min_group_size):
            raise UsageError(
                f"samples must be at least {least}: this loss compares those of a group"
            )
        # A subclass that collects for itself may give the rewards too.
        is_stock = type(self).collect is CompletionCollector.collect
        needs_reward = "advantage" in (optional.Loss(loss).in_keys or ["advantage"])
        if needs_reward and is_stock and not env.is_rewarded:
            raise UsageError("the env 'prompts' needs a reward, or an environment that gives one")
        self._rewarded = needs_reward or env.is_rewarded
        for name, value in {"kl_penalty": kl_penalty, "max_resamples": max_resamples}.items():
            if value and not needs_reward:
                raise UsageError(f"{name} is about the rewards, which this loss does not read")
        if max_resamples and samples < 2:
            raise UsageError("max_resamples compares a group's returns, so samples must be above 1")
        if max_staleness:
            _check_overlap(module, loss)
        for method in overridden(env, module):
            log.warning(
                "%s does not act in training: the collector 'completions' generates whole "
                "completions, and does not call it",
                method,
            )
        self.samples, self.kl_penalty = samples, kl_penalty
        self.mask_truncated_completions = mask_truncated_completions
        self.max_resamples, self._max_staleness = max_resamples, max_staleness
        self.sampler = sampler or Sampler(module)
        self.sampler.batch_size = micro_batch_size or self.sampler.batch_size
        self._overlap: Overlap[_Collected] | None = None
        reference = bool(kl_penalty or optional.Loss(loss).kl_to_ref_coeff)
        rows = min(micro_batch_size or MAX_STEPS, env.num_envs * samples)
        new_tokens = min(env.most_sampled, module.context_length or MAX_STEPS)
        lengths = (max(env.longest - env.max_new_tokens, 1), new_tokens)
        sizes = memory.Sizes(env.num_envs, samples, *lengths, rows, reference)
        super().__init__(env, module, loss, sizes)
        mixed = np.random.SeedSequence([seed, rank, *b"completions"]).generate_state(1)
        self._generator = torch.Generator().manual_seed(int(mixed[0]))
        self._episodes, self._generator_state = 0, self._generator.get_state()
        self.examples: list[dict[str, Any]] = []

    def collect(self) -> list[Episode]:
        """The episodes of the next batch. An override may call this as often as it likes."""
        episodes = latest = self._play(self.env.reset())
        for _ in range(self.max_resamples):
            groups = [latest[x : x + self.samples] for x in range(0, len(latest), self.samples)]
            equal = [group for group in groups if len({*summary.group_returns(group)[0]}) < 2]
            if not equal:
                break
            for call in (call for group in equal for x in group for call in x.calls):
                call.trained = False
            latest = self._play(self.env.draw(len(equal)))
            episodes = episodes + latest
        return episodes

    def close(self) -> None:
        if self._overlap:
            self._overlap.close()
        self.sampler.close()

    def state_dict(self) -> dict[str, Any]:
        state = self._generator_state if self._overlap else self._generator.get_state()
        return {"generator": state, "episodes": self._episodes}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._generator.set_state(state["generator"].cpu())
        self._episodes = int(state["episodes"])

    def _play(self, start: TensorDictBase) -> list[Episode]:
        noise = self._noise(len(start) * self.samples, self.env.most_sampled)
        return self.env.play(self.sampler, start, samples=self.samples, noise=noise)

    def _collect_and_count(self) -> _Collected:
        backbone = self.sampler.model.backbone
        before, episodes = backbone.tokens_computed, self.collect()
        self.sampler.release()
        computed = backbone.tokens_computed - before
        return _Collected(episodes, computed, self.env.drawn, self._generator.get_state())

    def _next_episodes(self) -> tuple[_Collected, dict[str, float]]:
        if not self._max_staleness:
            return self._collect_and_count(), {}
        # A checkpoint is of the batches that have been learnt from, so a resume skips no prompt.
        if self._overlap is None:
            self.env.delivered, self._generator_state = self.env.drawn, self._generator.get_state()
            arguments = (self.sampler, self._collect_and_count, self._max_staleness)
            self._overlap = Overlap(self.module, *arguments)
        collected, staleness = self._overlap.take()
        self.env.delivered, self._generator_state = collected.drawn, collected.generator
        self.module.expects_gap |= bool(staleness)
        return collected, {"staleness": staleness}

    def _noise(self, rows: int, steps: int) -> Tensor:
        """The uniform number that picks each token of each episode."""
        return torch.rand(steps, rows, generator=self._generator).T

    def _next_batch(self) -> TensorDictBase:
        backbone, rewarded = self.module.backbone, self._rewarded
        (episodes, computed, *_), lag = self._next_episodes()
        self._metrics = {**summary.metrics(episodes), "tokens_computed_sampling": computed, **lag}
        trained = [*map(_without_cuts, episodes)] if self.mask_truncated_completions else episodes
        batch = make_batch(self.module, trained, rewarded=rewarded)
        if self.mask_truncated_completions and not (self._episodes or batch["acted"].any()):
            log.warning("every completion was cut, and is left out; raise env.max_new_tokens")
        self.examples = summary.examples(episodes, self.module.tokenizer, rewarded=rewarded)
        if rewarded:
            equal = [len({*returns}) < 2 for returns in summary.group_returns(episodes)]
            self._metrics["equal_groups_fraction"] = float(np.mean(equal))
        ids = self._episodes + torch.arange(len(episodes), device=backbone.device)
        batch["collector", "traj_ids"] = ids.unsqueeze(1).expand_as(batch["action"])
        self._episodes += len(episodes)
        batch = self._complete(batch, episodes)
        if self.kl_penalty:
            self._penalise(batch)
        self.module.gaps = {}
        return batch

    def _penalise(self, batch: TensorDictBase) -> None:
        if self._reference is None:
            raise UsageError("kl_penalty was 0 at the start, so the first model was not kept")
        log_ratio = (batch["action_log_prob"] - batch["ref_log_prob"]).unsqueeze(-1)
        log_ratio = log_ratio.where(batch["acted"], 0)
        batch["next", "raw_reward"] = batch["next", "reward"]
        batch["next", "reward"] = batch["next", "reward"] - self.kl_penalty * log_ratio
        self._metrics["kl_to_ref"] = float(log_ratio.sum() / batch["acted"].sum().clamp(min=1))


def _check_overlap(module: CausalLM, loss: Loss | None) -> None:
    if loss is not None and not hasattr(loss, "clip_epsilon"):
        raise UsageError(
            "max_staleness needs a loss with an importance ratio and a clip_epsilon, as 'grpo', "
            f"'cispo' and 'ppo-clip' have; {type(loss).__name__} would not correct for old weights"
        )
    if module.backbone.shards:
        raise UsageError("max_staleness samples with a copy of the model, which shard rules out")


def _without_cuts(episode: Episode) -> Episode:
    calls = [
        dataclasses.replace(call, trained=False) if call.truncated or episode.truncated else call
        for call in episode.calls
    ]
    return dataclasses.replace(episode, calls=calls)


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
        if self.branch_at[-1] >= self.env.most_sampled:
            raise UsageError(
                f"branch_at has {self.branch_at[-1]}, but an episode samples at most "
                f"{self.env.most_sampled} tokens"
            )
        if self.samples % leaves or self.samples == leaves:
            raise UsageError(
                f"each start forks into {leaves:,} completions, and a group needs two starts to "
                f"compare; so samples must be {2 * leaves:,}, {3 * leaves:,} and so on, "
                f"not {self.samples}"
            )

    def _noise(self, rows: int, steps: int) -> Tensor:
        """Give episodes the same numbers, and so the same tokens, until they fork."""
        forks_left = (torch.arange(steps).unsqueeze(1) < torch.tensor(self.branch_at)).sum(1)
        together = self.branches**forks_left
        leaders = torch.arange(rows).unsqueeze(1) // together * together
        return super()._noise(rows, steps).gather(0, leaders)
