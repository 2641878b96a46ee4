"""Collecting groups of completions."""

import logging
from collections.abc import Iterator, Mapping
from typing import Annotated, Any

import numpy as np
import torch
from annotated_types import Interval
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rl_core import Env, Loss, UsageError, checked, optional
from rl_core.batch import to_device
from rl_envs_llm._finetune.prompt_env import PromptEnv
from rl_envs_llm._model.causal_lm import CausalLM

log = logging.getLogger("rl_envs_llm")
MAX_STEPS = 10**8  # in a batch
_REFERENCE_STEPS = 1024  # scored at a time, each with a vocabulary of logits


class CompletionCollector:
    """Yields batches of `[prompts * samples]` rows, each a prompt and one completion of it.

    The prompt is in `observation` and `attention_mask`, and the completion is `action`, of shape
    `[rows, time]`. The reward comes with its last token. Nothing follows a completion, even one
    that was cut, so the value after it is 0.

    Args:
        env: The env `prompts`.
        module: The module `causal-lm`.
        samples: How many completions of each prompt make a group.
        micro_batch_size: The most completions to generate at once, to bound memory.
        loss: If it has a `kl_to_ref_coeff`, batches get the `ref_log_prob` of the model as it is
            now: from a frozen copy, or with LoRA by switching the adapters off.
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
        loss: Loss | None = None,
        seed: int = 0,
        rank: int = 0,
    ) -> None:
        if not isinstance(env, PromptEnv) or not isinstance(module, CausalLM):
            raise UsageError("completions need the env 'prompts' and the module 'causal-lm'")
        if env.num_envs * samples * env.max_new_tokens > MAX_STEPS:
            raise UsageError(
                f"{env.num_envs:,} prompts with {samples:,} completions of {env.max_new_tokens:,} "
                f"tokens are past the limit of {MAX_STEPS:,} tokens in a batch"
            )
        if samples < (least := optional.Loss(loss).min_group_size):
            raise UsageError(
                f"samples must be at least {least}: this loss compares those of a group"
            )
        for part, stock, method in ((env, PromptEnv, "step"), (module, CausalLM, "forward")):
            if getattr(type(part), method) is not getattr(stock, method):
                log.warning(
                    "%s.%s does not act in training: the collector 'completions' generates whole "
                    "completions, and does not call it",
                    type(part).__name__,
                    method,
                )
        self.env, self.module, self.samples = env, module, samples
        self.micro_batch_size = micro_batch_size
        self._reference = module._reference() if optional.Loss(loss).kl_to_ref_coeff else None
        mixed = np.random.SeedSequence([seed, rank, *b"completions"]).generate_state(1)
        self._generator = torch.Generator().manual_seed(int(mixed[0]))
        self._episodes = 0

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

    def _collect(self) -> TensorDictBase:
        """The env stays on the CPU, and the finished batch goes to the model's device."""
        prompts = self.env.reset()
        group = torch.arange(len(prompts)).repeat_interleave(self.samples)
        start = prompts[group]
        parts = [self._generate(x) for x in start.split(self.micro_batch_size or len(start))]
        steps: Any = TensorDict.cat(parts)
        length = steps["mask"].sum(1)
        steps = steps[:, : int(length.max())]
        real, action = steps["mask"], steps["action"]

        whole = start.select("prompt_length", "prompt_index")
        whole["observation"] = torch.cat([start["observation"], action], 1)
        whole["attention_mask"] = torch.cat([start["attention_mask"], real], 1)
        score = self.env._score(whole, torch.ones_like(group, dtype=torch.bool))
        times = torch.arange(real.shape[1]).expand_as(real)
        done, value = times == length.unsqueeze(1) - 1, steps["state_value"]
        outcome: dict[Any, Tensor] = {
            "mask": real,
            "is_init": times == 0,
            "state_value": value,
            ("next", "state_value"): value.roll(-1, 1).where(real & ~done, 0),
            ("next", "reward"): score.unsqueeze(1).where(done, 0),
            ("next", "done"): done,
            ("next", "terminated"): steps["terminated"],
            ("next", "truncated"): done & ~steps["terminated"],
        }
        batch = start.select("observation", "attention_mask", "prompt_index")
        batch.update({key: x.unsqueeze(-1) for key, x in outcome.items()})
        batch.update({"action": action, "action_log_prob": steps["action_log_prob"]})
        batch.update({"group_id": group, "completion_length": length})
        episodes = self._episodes + torch.arange(len(group))
        batch["collector", "traj_ids"] = episodes.unsqueeze(1).expand_as(real)
        self._episodes += len(group)
        batch = to_device(batch, self.module._backbone.device)
        if self._reference is not None:
            rows = max(_REFERENCE_STEPS // real.shape[1], 1)
            pieces = batch.split(min(rows, self.micro_batch_size or rows))
            batch["ref_log_prob"] = torch.cat([self._reference(piece) for piece in pieces])
        return batch

    def _generate(self, state: TensorDictBase) -> TensorDictBase:
        """Step the env, without its reward, until every row is done: `[rows, max_new_tokens]`."""
        limit, zeros = self.env.max_new_tokens, state["length"].new_zeros
        action = zeros(len(state), limit) + self.env._pad
        log_prob, value = (zeros(len(state), limit, dtype=torch.float32) for _ in range(2))
        real, terminated = (zeros(len(state), limit, dtype=torch.bool) for _ in range(2))
        prompts = to_device(
            state.select("observation", "attention_mask"), self.module._backbone.device
        )
        decoder = self.module._decoder(prompts["observation"], prompts["attention_mask"], limit - 1)
        for time in range(limit):
            going = ~state["done"][:, 0]
            wanted = going[decoder.rows]
            token, picked = self.module._act(decoder.output, self._generator)
            for column, x in zip((action, log_prob, value), picked, strict=True):
                column[going, time] = x[wanted, 0].to(column.dtype)
            state = self.env._append(state.set("action", action[:, time : time + 1]))
            real[:, time], terminated[:, time] = going, going & state["terminated"][:, 0]
            if state["done"].all():
                break
            decoder.advance(token, ~state["done"][decoder.rows, 0])
        steps = {"action": action, "action_log_prob": log_prob, "state_value": value}
        return TensorDict({**steps, "mask": real, "terminated": terminated}, real.shape)
