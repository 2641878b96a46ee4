"""A Hugging Face causal language model as a policy."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from annotated_types import Interval
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, interaction_type
from torch import Tensor, nn

from rl_core import UsageError, checked
from rl_core.batch import to_device
from rl_envs_llm._env import token_chains
from rl_envs_llm._model import encoding, loading, passes, sampling
from rl_envs_llm._model.backbone import Backbone, Output
from rl_envs_llm._model.distribution import TokenDistribution, padded
from rl_envs_llm._model.passes import Completions
from rl_envs_llm._model.prefix_cache import PrefixCache
from rl_envs_llm._model.probe import is_exact

Source = str | os.PathLike[str]


class CausalLM(nn.Module):
    """A Hugging Face causal language model, which computes a group's prompt once.

    Calling it picks the next token of each chain of a hashing env. `get_dist` scores a batch of
    whole completions. Dropout is always off, so that a completion scores as it was sampled. A
    linear value head on the last hidden state learns if the loss has a critic.

    Args:
        model: A name on the Hugging Face hub, a folder, or a loaded model.
        tokenizer: A name, a folder or a loaded tokenizer; by default, the model's.
        temperature: Divides the logits, when sampling and when scoring.
        lora_rank: Train LoRA adapters of this rank, and leave the model's own weights frozen.
        lora_alpha: Scales the adapters, by this over the rank; by default twice the rank.
        lora_modules: The names of the layers to adapt; by default every linear one.
        dtype: What to load the weights as. In bfloat16, small updates to them round away.
        share_prompts: Compute equal prompts once, wherever a check finds that to be exact.
        trust_remote_code: Let the model's repository run its own code.
    """

    provides = ("time_dim",)
    changeable_options = ("temperature", "share_prompts", "trust_remote_code")
    minibatch_unit = "group"
    traceable = False  # which tokens are shared, and so every shape, depends on the batch
    # What an estimator asks for: the collector has stored the values, and time follows the rows.
    value_network, time_dim = None, 1
    _exports_at_run_end = True

    @checked
    def __init__(
        self,
        model: Source | nn.Module,
        *,
        tokenizer: Any = None,
        temperature: Annotated[float, Interval(ge=0.01, le=100)] = 1.0,
        lora_rank: Annotated[int, Interval(ge=1, le=4096)] | None = None,
        lora_alpha: Annotated[float, Interval(gt=0, le=1e6)] | None = None,
        lora_modules: list[str] | None = None,
        dtype: Literal["float32", "bfloat16"] = "float32",
        share_prompts: bool = True,
        trust_remote_code: bool = False,
    ) -> None:
        super().__init__()
        if not lora_rank and (lora_alpha or lora_modules):
            raise UsageError("lora_alpha and lora_modules need a lora_rank")
        self.in_keys = ["observation", "attention_mask", "completion_length"]
        self.out_keys = ["action", "action_log_prob", "state_value"]
        self.temperature, self.share_prompts = temperature, share_prompts
        loaded: Any = model
        if not isinstance(model, nn.Module):
            loaded = loading.load_model(model, dtype, trust_remote_code)
        if tokenizer is None:
            tokenizer = getattr(model, "name_or_path", "") if model is loaded else model
            if not tokenizer:
                raise UsageError("this model was not loaded by name, so it needs a tokenizer")
        if isinstance(tokenizer, str | os.PathLike):
            tokenizer = loading.load_tokenizer(tokenizer, trust_remote_code)
        if lora_rank:
            loaded = loading.add_lora(loaded, lora_rank, lora_alpha, lora_modules)
        self.model, self.tokenizer = loaded.eval(), tokenizer
        self._backbone = backbone = Backbone(loaded)
        self.vocab_size: int = backbone.vocab_size
        self.context_length: int | None = getattr(backbone.config, "max_position_embeddings", None)
        self.eos_token_ids = encoding.end_tokens(backbone.model, tokenizer, self.vocab_size)
        with torch.random.fork_rng([]):
            self.value_head = nn.Linear(backbone.hidden_size, 1).to(backbone.device)
        for parameter in self.value_head.parameters():
            nn.init.zeros_(parameter)
        self._prefixes: tuple[Any, PrefixCache] | None = None
        if hasattr(loaded, "disable_adapter"):
            self.register_state_dict_post_hook(_drop_frozen)
            self.register_load_state_dict_pre_hook(_supply_frozen)

    @property
    def critic_network(self) -> Self:
        return self

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.model.eval()
        return self

    def export(self, path: Source) -> None:
        """Write the model, with any adapters merged in, and its tokenizer for `from_pretrained`."""
        loading.export(self.model, self.tokenizer, Path(path).expanduser())

    @torch.no_grad()
    def forward(self, td: TensorDictBase) -> TensorDictBase:
        """Pick each chain's next token. Chains that grew since the last call cost one token."""
        tokens = td["observation"]
        chains = token_chains.unpad(
            tokens, token_chains.read_mask(td.get("attention_mask", None), tokens)
        )
        for row, chain in enumerate(chains):
            self._check_fits(len(chain), 1, f"the chain of row {row}")
        if is_exact(self._backbone, "search"):
            weights = [(x.data_ptr(), x._version) for x in self.model.parameters()]
            if self._prefixes is None or self._prefixes[0] != weights:
                self._prefixes = (weights, PrefixCache(self._backbone, None))
            output = self._prefixes[1](chains)
        else:
            output = sampling.uncached(self._backbone, chains)
        greedy = interaction_type() not in (None, InteractionType.RANDOM)
        action, log_prob, value = (x.to(tokens.device) for x in self._act(output, None, greedy)[1])
        batch = tokens.shape[:-1]
        td.set("action", action.view(*batch, 1)).set("state_value", value.view(*batch, 1))
        return td.set("action_log_prob", log_prob.view(batch))

    def _act(
        self, output: Output, generator: torch.Generator | None, greedy: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """The token, `[rows, 1]`; and on the CPU, the token, its log-probability and the value."""
        log_probs = sampling.log_probs(output.logits, self.temperature)
        action = log_probs.argmax(1, True) if greedy else sampling.sample(log_probs, generator)
        picked: Any = {
            "token": action,
            "log_prob": log_probs.gather(1, action),
            "value": self._value(output),
        }
        if not action.is_cpu:  # the one wait for this token
            picked = to_device(TensorDict(picked), "cpu")
        sampling.refuse_nan(picked["log_prob"])
        return action, [picked["token"], picked["log_prob"], picked["value"]]

    def _value(self, output: Output) -> Tensor:
        # Some models' hidden states run into the hundreds, where a step on the head would jump.
        hidden = output.hidden.to(self.value_head.weight.dtype)
        return self.value_head(nn.functional.rms_norm(hidden, hidden.shape[-1:]))

    def _decoder(self, prompt: Tensor, mask: Tensor, room: int) -> sampling.Decoder:
        cached = is_exact(self._backbone, "sampling")
        return sampling.Decoder(self._backbone, prompt, mask, room, cached, self.share_prompts)

    def get_dist(self, td: TensorDictBase) -> TokenDistribution:
        """The distribution at each step of `[rows]` completions. It also writes `state_value`.

        `observation` and `attention_mask` are the prompts, `action` is `[rows, time]`, and
        `completion_length`, if given, says how many of a row's steps are real.
        """
        self._prefixes = None  # the weights are about to change
        batch = self._read(td)
        output = self._outputs(self._backbone, batch)
        td.set("state_value", padded(self._value(output).squeeze(1), batch.real).unsqueeze(-1))
        return TokenDistribution(sampling.log_probs(output.logits, self.temperature), batch.real)

    def build_dist_from_params(self, td: TensorDictBase) -> TokenDistribution:
        raise UsageError(
            "a language model does not store the logits with which it acted; "
            "use a loss that clips the ratio, such as 'grpo' or 'ppo-clip'"
        )

    def _read(self, td: TensorDictBase) -> Completions:
        prompt, action = td["observation"].long(), td["action"].long()
        if td.ndim != 1 or prompt.ndim != 2 or action.ndim != 2:
            raise UsageError(
                "a language model trains on [rows] of prompts [rows, length] and actions "
                f"[rows, time], as the collector 'completions' gives; not {list(td.batch_size)} "
                f"of {list(prompt.shape)} and {list(action.shape)}"
            )
        mask = token_chains.read_mask(td.get("attention_mask", None), prompt)
        real = torch.ones_like(action, dtype=torch.bool)
        if "completion_length" in td:
            real = real.cumsum(1) <= td["completion_length"].reshape(-1, 1)
        for row in (~mask.any(1)).nonzero()[:1, 0].tolist():
            raise UsageError(f"the prompt of row {row} is empty")
        return Completions(prompt, mask, action, real)

    def _outputs(self, backbone: Backbone, batch: Completions) -> Output:
        exact = is_exact(backbone, "training")
        if exact and self.share_prompts and passes.sharing_pays(batch):
            return passes.shared(backbone, batch)
        return passes.unshared(backbone, batch, lean=exact)

    def _reference(self) -> Callable[[TensorDictBase], Tensor]:
        """Scores completions under the present weights, less any adapters, from now on."""
        backbone, context = self._backbone, getattr(self.model, "disable_adapter", None)
        if context is None:
            backbone = Backbone(copy.deepcopy(self.model).requires_grad_(False))
            backbone.exact, context = self._backbone.exact, contextlib.nullcontext
        return functools.partial(self._frozen_log_prob, backbone, context)

    @torch.no_grad()
    def _frozen_log_prob(self, backbone: Backbone, context: Any, td: TensorDictBase) -> Tensor:
        batch = self._read(td)
        with context():
            log_probs = sampling.log_probs(self._outputs(backbone, batch).logits, self.temperature)
        return TokenDistribution(log_probs, batch.real).log_prob(batch.action)

    def _encode(self, prompts: Sequence[Any], places: Sequence[str], **style: Any) -> Any:
        return encoding.encode(self.tokenizer, self.vocab_size, prompts, places, **style)

    def _check_fits(self, length: int, new: int, what: str) -> None:
        if not length:
            raise UsageError(f"{what} is empty")
        if self.context_length and length + new > self.context_length:
            room = self.context_length - length
            advice = f" or lower max_new_tokens to {room:,}" if room > 0 else ""
            raise UsageError(
                f"{what} has {length:,} tokens, and with {new:,} more it is past the model's "
                f"context of {self.context_length:,}; shorten it{advice}"
            )


def _frozen(module: CausalLM, prefix: str) -> dict[str, Tensor]:
    named = module.model.named_parameters(f"{prefix}model", remove_duplicate=False)
    return {name: parameter for name, parameter in named if not parameter.requires_grad}


def _drop_frozen(module: CausalLM, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    """With adapters, the state is theirs alone: the rest can be loaded again by its name."""
    for name in _frozen(module, prefix):
        state.pop(name, None)


def _supply_frozen(module: CausalLM, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, parameter in _frozen(module, prefix).items():
        state.setdefault(name, parameter)
