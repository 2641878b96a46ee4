"""The env that fine-tuning runs in: a user's prompts, and a reward for each completion."""

import hashlib
import itertools
import logging
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import numpy as np
import torch
from annotated_types import Interval
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from rl_core import Categorical, Composite, UsageError, checked, remember
from rl_envs_llm._env import token_chains
from rl_envs_llm._env.hashing_env import LLMHashingEnv
from rl_envs_llm._env.reward import BUILT_IN, Reward, RewardSource
from rl_envs_llm._finetune.prompt_files import Prompt, PromptSource, read_prompts
from rl_envs_llm._model.causal_lm import CausalLM

log = logging.getLogger("rl_envs_llm")


class PromptEnv(LLMHashingEnv):
    """A hashing env that resets to the next of your prompts, in a new order for each pass.

    Args:
        module: The language model, whose tokenizer and context the prompts must fit.
        prompts: A JSON Lines, CSV or text file; a `prompts` component; or a list of rows.
        reward: "file.py:function", or a `reward` component. The function asks by parameter name
            for any of `prompt`, `completion`, `prompt_ids`, `completion_ids` and the columns.
        num_envs: How many prompts make a batch.
        max_new_tokens: Cut a completion after this many tokens.
        prompt_column: The column that holds a string, or a list of chat messages.
        chat: Whether to use the chat template; by default, if the tokenizer has one.
        system: A system message for the prompts that have none.
        holdout: The share of the prompts that training leaves for evaluation.
        eval_prompts: Prompts for evaluation, in place of that share.
        evaluation: Play the evaluation's prompts.
    """

    recipe_defaults: ClassVar[Mapping[str, Any]] = {
        "module": {"name": "causal-lm"},
        "collector": {"name": "completions"},
        "loss": {"name": "grpo", "entropy_coeff": 0.0},
        "estimator": {"gamma": 1.0},
        "learner": {"epochs": 1, "minibatch_size": None, "learning_rate": 1e-5},
        "optimizer": {"eps": 1e-8, "max_grad_norm": 1.0},
    }

    @checked
    def __init__(
        self,
        module: CausalLM,
        *,
        prompts: PromptSource,
        reward: RewardSource,
        num_envs: Annotated[int, Interval(ge=1, le=65_536)] = 4,
        max_new_tokens: Annotated[int, Interval(ge=1, le=1_000_000)] = 64,
        prompt_column: str = "prompt",
        chat: bool | None = None,
        system: str | None = None,
        holdout: Annotated[float, Interval(ge=0, lt=1)] = 0.1,
        eval_prompts: PromptSource | None = None,
        evaluation: bool = False,
    ) -> None:
        if not isinstance(module, CausalLM):
            raise UsageError(f"prompts need the module 'causal-lm', not {type(module).__name__}")
        self._prompts: list[Prompt] = []
        super().__init__(
            module.vocab_size,
            tokenizer=module.tokenizer,
            text_output=False,
            eos_token_id=module.eos_token_ids,
        )
        self.num_envs, self.max_new_tokens = num_envs, max_new_tokens
        self._reward = Reward(reward)
        rows = read_prompts(prompts, prompt_column)
        rows, unseen = _split(rows, holdout if eval_prompts is None else 0.0)
        if eval_prompts is not None:
            unseen = read_prompts(eval_prompts, prompt_column)
        if evaluation and holdout and not unseen:
            log.warning("there are too few prompts to hold any out, so these were trained on")
        if any("completion" in row.columns for row in rows):
            log.warning("the reward's `completion` is the model's, not the column of that name")
        # Both sets are checked now, so that a bad row does not wait for the end of training.
        self._prompts = unseen if evaluation and unseen else rows
        for part in [self._prompts] if evaluation else [unseen, rows]:
            self._check_columns(part, self._reward)
            self._tokens = self._tokenize(part, module, chat, system)
        self._set_specs(torch.Size([num_envs]))
        self.set_seed(0)

    def _check_columns(self, prompts: list[Prompt], reward: Reward) -> None:
        first = {tuple(prompt.columns): prompt for prompt in reversed(prompts)}
        for names, prompt in reversed(first.items()):
            reward.check([*BUILT_IN, *names], prompt.place)

    def _tokenize(
        self, prompts: list[Prompt], module: CausalLM, chat: bool | None, system: str | None
    ) -> list[Any]:
        chains = []
        for start in range(0, len(prompts), 1024):
            part = prompts[start : start + 1024]
            places = [f"the prompt in {prompt.place}" for prompt in part]
            encoded = module._encode([x.content for x in part], places, chat=chat, system=system)
            for chain, place in zip(encoded, places, strict=True):
                module._check_fits(len(chain), self.max_new_tokens, place)
                chains.append(np.array(chain, dtype=np.int32))
        return chains

    def _set_specs(self, batch: torch.Size) -> None:
        super()._set_specs(batch)
        index = Categorical(len(self._prompts) or 1, (*batch, 1))
        specs = dict(self.observation_spec.items())
        self.observation_spec = Composite(specs, prompt_index=index, shape=batch)

    def set_seed(self, seed: int) -> None:
        self.load_state_dict({"seed": seed, "drawn": 0})

    def state_dict(self) -> dict[str, Any]:
        """Where the env is in its order of prompts."""
        return {"seed": self._seed, "drawn": self._drawn}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._seed, self._drawn = int(state["seed"]), int(state["drawn"])
        count = len(self._prompts)
        passes = (
            np.random.default_rng([self._seed, number]).permutation(count)
            for number in itertools.count(self._drawn // count)
        )
        self._order = itertools.islice(
            itertools.chain.from_iterable(passes), self._drawn % count, None
        )

    def reset(self, td: TensorDictBase | None = None) -> TensorDictBase:
        """Draw the next prompts. With `_reset`, the marked rows go back to the ones they have."""
        if td is None or "_reset" not in td:
            drawn = [int(row) for row in itertools.islice(self._order, self.num_envs)]
            self._drawn += self.num_envs
            tokens, mask = token_chains.pad_left([self._tokens[row] for row in drawn], self._pad)
            td = TensorDict(observation=tokens, attention_mask=mask, batch_size=[self.num_envs])
            td["prompt_index"] = torch.tensor(drawn).unsqueeze(1)
        return super().reset(td).set("prompt_index", td["prompt_index"])

    def _append(self, td: TensorDictBase) -> TensorDictBase:
        return super()._append(td).set("prompt_index", td["prompt_index"])

    def _at_limit(self, length: Tensor, prompt_length: Tensor) -> Tensor:
        return length - prompt_length >= self.max_new_tokens

    def _annotate(
        self, samples: list[dict[str, Any]], state: TensorDictBase, rows: Tensor
    ) -> tuple[list[dict[str, Any]], list[str]]:
        prompts = [self._prompts[row] for row in state["prompt_index"][rows].flatten().tolist()]
        samples = [
            {**prompt.columns, **sample, "prompt": prompt.content}
            for prompt, sample in zip(prompts, samples, strict=True)
        ]
        return samples, [prompt.place for prompt in prompts]


def _split(prompts: list[Prompt], share: float) -> tuple[list[Prompt], list[Prompt]]:
    """Training's and evaluation's, by the text alone: no seed, order or repeat lets one leak.

    Those whose hashes lie below a cut are held out. A run keeps its first cut, so that prompts
    which are added or removed move no other across it.
    """
    keys = [hashlib.sha256(ascii(x.content).encode()).hexdigest() for x in prompts if share]
    cut = sorted(set(keys))[int(share * len(set(keys)))] if share else ""
    first_share, cut = remember("prompts: holdout", list[Any]([share, cut]))
    if share and share != first_share:
        raise UsageError(
            f"this run holds out a share of {first_share} of its prompts and has trained on the "
            f"rest, so env.holdout cannot become {share}"
        )
    if not share:
        return prompts, []
    pairs = list(zip(prompts, keys, strict=True))
    if max(keys) < cut:
        raise UsageError("all of these prompts are among those that the run holds out; add more")
    return [x for x, key in pairs if key >= cut], [x for x, key in pairs if key < cut]
