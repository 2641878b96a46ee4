"""A Hugging Face causal language model as a policy."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from annotated_types import Interval
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import InteractionType, interaction_type
from torch import Tensor, nn

from rl_core import UsageError, checked, distributed
from rl_core.batch import to_device
from rl_envs_llm._chains import token_chains
from rl_envs_llm._model import adapters, checkpointing, experts, loading, probe, sampling, scoring
from rl_envs_llm._model.backbone import Backbone, Output
from rl_envs_llm._model.decoder import Decoder
from rl_envs_llm._model.distribution import TokenDistribution
from rl_envs_llm._model.turn_ends import turn_ends

log = logging.getLogger("rl_envs_llm")
Source = str | os.PathLike[str]


class CausalLM(nn.Module):
    """A Hugging Face causal language model, which computes each distinct prefix of a batch once.

    Calling it picks the next token of each chain of a hashing env. `get_dist` scores a batch of
    whole completions. Dropout is always off, so that a completion scores as it was sampled. A
    linear value head on the last hidden state learns if the loss has a critic.

    Args:
        model: A name on the Hugging Face hub, a folder, or a loaded model. If it is a PEFT
            adapter, that goes on learning.
        tokenizer: A name, a folder or a loaded tokenizer; by default, the model's.
        chat_template: A Jinja file, or its text, to replace the tokenizer's template.
        temperature: Divides the logits, when sampling and when scoring.
        top_k: Sample only from so many of the likeliest tokens, and score samples among those.
        top_p: The same for the likeliest tokens that together have this probability.
        token_budget: The most tokens to hold activations for, or else the longest chain's. It
            bounds an update's memory and keeps the sharing, at the cost of a second forward pass.
        lora_rank: Train LoRA adapters of this rank, and leave the model's own weights frozen.
        lora_alpha: Scales the adapters, by this over the rank; by default twice the rank.
        lora_modules: The names of the layers to adapt; by default every linear one.
        load_in_4bit: Quantize the frozen weights under an adapter to NF4, as QLoRA does.
        load_in_8bit: Quantize them to 8 bits instead.
        router_aux_loss_coef: The weight of a mixture of experts' load-balancing loss; by default,
            that in the model's config.
        dtype: What to load the weights as. In bfloat16, small updates to them round away, so a
            loaded model that would train in half precision is converted, unless this allows it.
        mixed_precision: Compute in bfloat16, and keep the weights and their updates in float32.
        activation_checkpointing: Keep only each layer's input, and run the layer again in the
            backward pass. It is on by default if the loaded model has its own switched on.
        shard: Under torchrun, split the weights, gradients and optimiser state over the ranks.
        save_merged: Whether a run with an adapter leaves the merged model, besides the adapter.
        share_prompts: Compute equal prefixes once, wherever a check finds that to be exact.
        trust_remote_code: Let the model's repository run its own code.
        device: Where to put it; by default, where it was loaded.
        evaluation: It will not train, so it is whole whatever `shard` says.
    """

    provides = ("time_dim",)
    changeable_options = (
        *("temperature", "top_k", "top_p"),
        *("token_budget", "mixed_precision", "activation_checkpointing"),
        *("shard", "share_prompts", "trust_remote_code", "router_aux_loss_coef"),
    )
    scores_only_acted = True
    minibatch_unit = "group"
    traceable = False  # which tokens are shared, and so every shape, depends on the batch
    # What an estimator asks for: the collector has stored the values, and time follows the rows.
    value_network, time_dim = None, 1
    _stepping: tuple[object, Decoder] | None = None  # for `forward`, with the weights' version
    # A collector empties this, and the next `get_dist` notes how far it scores from the sampling.
    gaps: dict[str, float] | None = None
    expects_gap = False  # true once a gap has been warned of, or if older weights sample

    @checked
    def __init__(
        self,
        model: Source | nn.Module,
        *,
        tokenizer: Any = None,
        chat_template: Source | None = None,
        temperature: Annotated[float, Interval(ge=0.01, le=100)] = 1.0,
        top_k: Annotated[int, Interval(ge=1, le=2**32)] | None = None,
        top_p: Annotated[float, Interval(gt=0, le=1)] = 1.0,
        token_budget: Annotated[int, Interval(ge=1, le=10**9)] | None = None,
        lora_rank: Annotated[int, Interval(ge=1, le=4096)] | None = None,
        lora_alpha: Annotated[float, Interval(gt=0, le=1e6)] | None = None,
        lora_modules: list[str] | None = None,
        load_in_4bit: bool = False,
        load_in_8bit: bool = False,
        router_aux_loss_coef: Annotated[float, Interval(ge=0, le=1e6)] | None = None,
        dtype: Literal["float32", "bfloat16"] = "float32",
        mixed_precision: bool = False,
        activation_checkpointing: bool | None = None,
        shard: bool = False,
        save_merged: bool = True,
        share_prompts: bool = True,
        trust_remote_code: bool = False,
        device: torch.device | str | None = None,
        evaluation: bool = False,
    ) -> None:
        super().__init__()
        if not lora_rank and (lora_alpha or lora_modules):
            raise UsageError("lora_alpha and lora_modules need a lora_rank")
        self.in_keys = list(scoring.KEYS)
        self.out_keys = ["action", "action_log_prob", "state_value"]
        self.temperature, self.top_k, self.top_p = temperature, top_k, top_p
        self.token_budget, self.share_prompts = token_budget, share_prompts
        loaded: Any = model
        if shard and isinstance(model, nn.Module):
            raise UsageError("shard needs a model's name or folder, so that no rank loads it whole")
        shard = shard and not evaluation and distributed.world_size() > 1
        bits = 4 * load_in_4bit + 8 * load_in_8bit
        if bits > 8 or (bits and (shard or isinstance(model, nn.Module))):
            raise UsageError(
                "load_in_4bit and load_in_8bit exclude each other and shard, and need a model's "
                "name or folder"
            )
        place = loading.find_device(device or "cpu")
        if not isinstance(model, nn.Module):
            options = loading.quantization(bits, dtype, place) if bits else {}
            loaded = loading.load_model(model, dtype, trust_remote_code, mapped=shard, **options)
        self._source = model if isinstance(model, str | os.PathLike) else None
        tokenizer = loading.tokenizer_of(model, tokenizer, trust_remote_code)
        if chat_template is not None:
            tokenizer = loading.with_template(tokenizer, chat_template)
        if not lora_rank and not evaluation:
            loading.warn_of_unused_adapter(model)
        loaded = adapters.prepare(loaded, lora_rank, lora_alpha, lora_modules)
        adapters.keep_differentiable(loaded)
        is_narrow = any(x.requires_grad and x.element_size() < 4 for x in loaded.parameters())
        if is_narrow and dtype == "float32" and not shard:
            loading.to_float32(loaded)
        self.model, self.tokenizer, self.save_merged = loaded.eval(), tokenizer, save_merged
        self.backbone = backbone = Backbone(loaded)
        if activation_checkpointing is None:
            activation_checkpointing = backbone.model.is_activation_checkpointing
        backbone.mixed, backbone.checkpoints = mixed_precision, bool(activation_checkpointing)
        self._check_settings(getattr(torch, dtype) if shard else None)
        self.vocab_size: int = backbone.vocab_size
        self._find_ends()
        if shard:
            self._shard(getattr(torch, dtype), place)
        elif device is not None:
            self.model.to(device)
        self.context_length: int | None = getattr(backbone.config, "max_position_embeddings", None)
        self.router_aux_loss_coef = experts.coefficient(backbone.config, router_aux_loss_coef)
        with torch.random.fork_rng([]):
            self.value_head = nn.Linear(backbone.hidden_size, 1).to(backbone.device)
        for parameter in self.value_head.parameters():
            nn.init.zeros_(parameter)
        if adapters.has_adapter(loaded):
            adapters.store_only_adapter(self)

    def _find_ends(self) -> None:
        """Find the tokens that end a turn, and make `generate` stop at them too."""
        model = self.backbone.model
        own = loading.end_tokens(model, self.tokenizer, self.vocab_size)
        self.turn_ends = turn_ends(self.tokenizer, own)
        known = (x for x in self.turn_ends if x is not None and x < self.vocab_size)
        self.eos_token_ids = list(dict.fromkeys([*own, *known]))
        if self.eos_token_ids and getattr(model, "generation_config", None):
            model.generation_config.eos_token_id = list(self.eos_token_ids)

    def _check_settings(self, dtype: torch.dtype | None) -> None:
        """Refuse settings that do not go together. `dtype` is what sharding will convert to."""
        backbone = self.backbone
        trained = {x.dtype for x in self.model.parameters() if x.requires_grad}
        trained = {dtype} if dtype and not adapters.has_adapter(self.model) else trained
        if backbone.checkpoints and not checkpointing.layers(backbone.model):
            raise UsageError(f"{type(backbone.model).__name__} has no layers to checkpoint")
        if dtype and backbone.is_quantized:
            raise UsageError("a quantized model cannot be sharded")
        if backbone.mixed and trained - {torch.float32}:
            raise UsageError('mixed_precision keeps float32 weights, so it needs dtype = "float32"')
        if not (self.save_merged or adapters.has_adapter(self.model)):
            raise UsageError(
                "save_merged = false needs an adapter, or the run would leave no model"
            )

    def _shard(self, dtype: torch.dtype, device: torch.device) -> None:
        from rl_envs_llm._model.sharding import Shards

        backbone = self.backbone
        backbone.shards = Shards(self.model, backbone, dtype, device)
        probe.sharing(backbone, "sampling")
        probe.sharing(backbone, "training")  # now, since it adds to every rank's gradients
        distributed.all_gather(None)
        self.model.zero_grad()

    def close(self) -> None:
        """After this, a sharded model no longer waits for other ranks, and cannot be used."""
        if self.backbone.shards:
            self.backbone.shards.close()

    @property
    def critic_network(self) -> Self:
        return self

    def train(self, mode: bool = True) -> Self:
        self.training = mode  # the model stays in eval mode
        return self

    def export(self, path: Source) -> None:
        """Write the model, with any adapters merged in, and its tokenizer for `from_pretrained`."""
        shards = self.backbone.shards
        model = shards.whole() if shards else self.model
        if adapters.has_adapter(model):
            model = adapters.merged(model)
        loading.export(model, self.tokenizer, Path(path).expanduser())

    def _export_adapter(self, path: Path) -> None:
        shards = self.backbone.shards
        model = shards.whole(only_adapter=True) if shards else self.model
        if folder := loading.base_folder(self._source):
            model.active_peft_config.base_model_name_or_path = folder
        loading.export(model, self.tokenizer, path)

    def saved_folders(self) -> dict[str, Callable[[Path], None]]:
        """What a run leaves in its folder: a function that writes each, by name."""
        folders: dict[str, Callable[[Path], None]] = {}
        if adapters.has_adapter(self.model):
            folders["adapter"] = self._export_adapter
        return folders | ({"model": self.export} if self.save_merged else {})

    @torch.no_grad()
    def forward(self, td: TensorDictBase) -> TensorDictBase:
        """Pick each chain's next token. Chains that grew since the last call cost one token."""
        tokens = td["observation"]
        chains = token_chains.unpad(
            tokens, token_chains.read_mask(td.get("attention_mask", None), tokens)
        )
        for row, chain in enumerate(chains):
            self.check_fits(len(chain), 1, f"the chain of row {row}")
        version = self.backbone.weights_version()
        if self._stepping is None or self._stepping[0] != version:
            self._stepping = (version, probe.make_decoder(self.backbone, budget=self.token_budget))
        greedy = interaction_type() not in (None, InteractionType.RANDOM)
        noise = None if greedy else torch.rand(len(chains), 1)
        picked = self.pick(self._stepping[1].start(chains, 0), noise)
        action, log_prob, value = (x.to(tokens.device) for x in picked)
        batch = tokens.shape[:-1]
        td.set("action", action.view(*batch, 1)).set("state_value", value.view(*batch, 1))
        return td.set("action_log_prob", log_prob.view(batch))

    def pick(
        self, output: Output, noise: Tensor | None, settings: sampling.Settings | None = None
    ) -> list[Tensor]:
        """Each row's token, log-probability and value, on the CPU. With no noise, the likeliest."""
        log_probs = (settings or self.settings).log_probs(output.logits)
        action = log_probs.argmax(1, True) if noise is None else sampling.sample(log_probs, noise)
        picked: Any = {
            "token": action,
            "log_prob": log_probs.gather(1, action),
            "value": self._value(output.hidden),
        }
        if not action.is_cpu:  # the one wait for this token
            picked = to_device(TensorDict(picked), "cpu")
        sampling.refuse_nan(picked["log_prob"])
        return [picked["token"], picked["log_prob"], picked["value"]]

    def _value(self, hidden: Tensor) -> Tensor:
        # Some models' hidden states run into the hundreds, where a step on the head would jump.
        hidden = hidden.to(self.value_head.weight.dtype)
        return self.value_head(nn.functional.rms_norm(hidden, hidden.shape[-1:]))

    @property
    def settings(self) -> sampling.Settings:
        return sampling.Settings(self.temperature, self.top_k, self.top_p)

    def decoder(self) -> Decoder:
        """A new cache to generate through, which holds until the weights change."""
        share, budget = self.share_prompts, self.token_budget
        return probe.make_decoder(self.backbone, share=share, budget=budget)

    def get_dist(self, td: TensorDictBase) -> TokenDistribution:
        """The distribution at each step of `[rows]` completions. It also writes `state_value`.

        `observation` and `attention_mask` are the prompts, and `action` is `[rows, time]`. If they
        are given, `completion_length` says how many of a row's steps are real, and `acted` which
        of those to score and value. Nothing after a row's last scored step is computed.
        """
        self._stepping = None  # the weights are about to change
        self.backbone.training_passes += torch.is_grad_enabled()
        batch = scoring.read(td)
        balance = bool(self.router_aux_loss_coef) and torch.is_grad_enabled()
        dist, (hidden, rows, balancing_loss) = self._compute(self.backbone, td, batch, balance)
        if balancing_loss is not None and balancing_loss.requires_grad:
            dist.aux_losses["loss_router"] = self.router_aux_loss_coef * balancing_loss
        values = nn.functional.pad(self._value(hidden), (0, 0, 0, 1))  # the row -1 is 0
        td.set("state_value", values[self.backbone.upload(rows)[0]])
        if self.gaps == {} and "action_log_prob" in td and batch.scored.any():
            self.gaps |= self._compare_with_sampling(dist, td, batch)
        elif self.gaps == {}:  # a step may follow, after which a gap would be no fault
            self.gaps = None
        return dist

    def build_dist_from_params(self, td: TensorDictBase) -> TokenDistribution:
        raise UsageError(
            "a language model does not store the logits with which it acted; "
            "use a loss that clips the ratio, such as 'grpo' or 'ppo-clip'"
        )

    @torch.no_grad()
    def get_dist_of(self, backbone: Backbone, td: TensorDictBase) -> TokenDistribution:
        """The distribution that a frozen model gives a batch, with this module's settings."""
        return self._compute(backbone, td, scoring.read(td), False)[0]

    def _compute(
        self, backbone: Backbone, td: TensorDictBase, batch: scoring.Completions, balance: bool
    ) -> tuple[TokenDistribution, scoring.Computed]:
        share, budget = self.share_prompts, self.token_budget
        computed = scoring.compute(backbone, batch, share=share, budget=budget, balance=balance)
        steps = (computed.rows, td["action"], batch.written)
        return TokenDistribution(backbone, computed.hidden, *steps, self.settings, budget), computed

    @torch.no_grad()
    def _compare_with_sampling(
        self, dist: TokenDistribution, td: TensorDictBase, batch: scoring.Completions
    ) -> dict[str, float]:
        """How far a batch scores from its sampling. The probe's chains are too short to tell."""
        gaps = (dist.log_prob(td["action"]) - td["action_log_prob"]).abs().cpu()
        gaps = gaps[torch.from_numpy(batch.scored)]
        gap = float(gaps.max())
        if gap > max(0.01, 128 * self.backbone.precision) and not self.expects_gap:
            self.expects_gap = True
            log.warning(
                "before any update, %s scores a token %.2g from the log-probability with which it "
                "sampled it, so the ratios are not 1. Rounding can do this, and so does "
                "LongRoPE unless all chains stay on one side of its boundary",
                type(self.backbone.model).__name__,
                gap,
            )
        return {"log_prob_gap": float(gaps.mean()), "log_prob_gap_max": gap}

    def check_fits(self, length: int, new: int, what: str) -> None:
        """Refuse a chain of `length` tokens that has no room for `new` ones. `what` names it."""
        if not length:
            raise UsageError(f"{what} is empty")
        if self.context_length and length + new > self.context_length:
            room = self.context_length - length
            advice = f" or lower max_new_tokens to {room:,}" if room > 0 else ""
            raise UsageError(
                f"{what} has {length:,} tokens, and with {new:,} more it is past the model's "
                f"context of {self.context_length:,}; shorten it{advice}"
            )
