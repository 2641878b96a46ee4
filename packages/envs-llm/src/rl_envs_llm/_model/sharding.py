"""A model that FSDP2 splits over the ranks, each of which makes as many passes as it needs.

FSDP2 wants the same passes on every rank. So each pass is a job of a `Lockstep`, and a rank that
has none of that kind runs one idle token, whose gradient is zero.

The layers are gathered one at a time. The root, which has the embeddings and the head, stays
gathered from a forward pass until a backward pass or a collective, so that the head can be called.
"""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard

from rl_core import UsageError, distributed
from rl_envs_llm._model import adapters, checkpointing

if TYPE_CHECKING:
    from transformers import PreTrainedModel

    from rl_envs_llm._model.backbone import Backbone

# The jobs, in the order of a batch. Those from 1 up are forward passes of the snapshots.
_FORWARD = 0
_LEARN, _RELEASE, _GATHER_ADAPTER, _GATHER_ALL = range(2**20, 2**20 + 4)


class Shards:
    """Splits a model in place, a layer at a time. Every rank must make one at the same time.

    Args:
        model: The model, with any adapter.
        backbone: What calls it.
        dtype: What its weights are to be, which they need not be yet.
        device: This rank's.
    """

    def __init__(
        self, model: PreTrainedModel, backbone: Backbone, dtype: torch.dtype, device: torch.device
    ) -> None:
        if not hasattr(FSDPModule, "reset_iter_state"):
            raise UsageError(f"shard needs torch 2.13 or later, not {torch.__version__}")
        self._model, self._root, self._backbone = model, backbone.model, backbone
        self._device, self._layers = device, checkpointing.layers(self._root.get_decoder())
        if not self._layers:
            raise UsageError(f"{type(self._root).__name__} has no layers to shard")
        self._hollow = _with_weights(model, [x.detach().to("meta") for x in model.parameters()])
        self._split(dtype)
        self.weights = list(model.parameters())
        """The sharded weights. While some are gathered, the model lists those instead."""
        layers = [_bytes(x) for x in self._layers]
        self.most_gathered = _bytes(model) - sum(layers) + max(layers) * (2 - backbone.mixed)
        """The bytes of the root and two layers: one that runs, and the next."""
        self._snapshots: dict[int, list[Tensor]] = {}
        self._wanted = self._shown = _FORWARD  # whose weights to use, and whose are in the model
        self._in_turn, self._closed = False, False
        self._root.register_forward_pre_hook(self._before_any_pass, prepend=True)
        self._root.register_state_dict_pre_hook(self._before_state)
        self._root.register_load_state_dict_pre_hook(self._before_state)
        self._lockstep = distributed.Lockstep(self._stand_in, self._release)

    def __reduce__(self) -> Any:
        raise UsageError("a sharded model cannot be copied; load the folder that its run leaves")

    def _split(self, dtype: torch.dtype) -> None:
        mesh = init_device_mesh(self._device.type, (distributed.world_size(),))
        mixed = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        stored, adapted = self._backbone.head.weight.dtype, adapters.has_adapter(self._model)
        for unit in [*self._layers, self._root]:
            for x in unit.parameters():
                follows = x.dtype == stored and not (adapted and x.requires_grad)
                if (follows or dtype == torch.float32) and not distributed.is_sharded(x):
                    x.data = x.data.to(dtype)  # an adapter stays in float32
            is_layer = unit is not self._root
            policy = mixed if self._backbone.mixed and is_layer else MixedPrecisionPolicy()
            fully_shard(unit, mesh=mesh, reshard_after_forward=is_layer, mp_policy=policy)
        self._root.set_reduce_scatter_unused_params(True)  # such as an expert with no token
        # In a pass that runs inside a backward pass, FSDP2 would neither free a layer nor note
        # which came before it.
        units: list[Any] = [self._root, *self._layers]
        for before, unit in zip([units[-1], *units], units, strict=False):
            unit.set_modules_to_backward_prefetch([before])
        for layer in units[1:]:
            layer.register_forward_hook(lambda layer, *_: layer.reshard())

    def close(self) -> None:
        self._closed = True
        self._lockstep.close()

    @contextlib.contextmanager
    def forward_pass(self) -> Iterator[None]:
        """Make one pass with the other ranks. It gets no graph, unless it is within `learning`."""
        if self._in_turn:
            yield
            return
        self._wait_for(self._wanted)
        with self._turn(self._wanted), torch.no_grad():
            yield

    @contextlib.contextmanager
    def learning(self) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """Make one forward pass, and a backward pass from the (output, gradient) pairs added."""
        self._wait_for(_LEARN)
        with self._learning() as pairs:
            yield pairs

    def hold_root(self, *_: object) -> None:
        """Make sure that the head can be called."""
        if not self._holds_root or self._shown != self._wanted:
            with self.forward_pass():
                self._idle_pass()

    def snapshot(self) -> int:
        """Keep this rank's part of the weights that train, for `using`."""
        number = len(self._snapshots) + 1
        self._release_now()
        self._snapshots[number] = [x.clone() for x in self._trained_parts()]
        return number

    @contextlib.contextmanager
    def using(self, snapshot: int) -> Iterator[None]:
        self._wanted = snapshot
        try:
            yield
        finally:
            self._wanted = _FORWARD

    def whole(self, *, only_adapter: bool = False) -> PreTrainedModel:
        """A plain copy on this rank's CPU. With `only_adapter`, frozen layers have no data."""
        job = _GATHER_ADAPTER if only_adapter else _GATHER_ALL
        self._wait_for(job)
        return _with_weights(self._hollow, [x if x.is_meta else x.cpu() for x in self._gather(job)])

    def _gather(self, job: int) -> Iterator[Tensor]:
        self._release()
        in_layers = {x for layer in self._layers for x in layer.parameters()}
        for weight in self.weights:
            if job == _GATHER_ADAPTER and weight in in_layers and not weight.requires_grad:
                yield torch.empty(weight.shape, dtype=weight.dtype, device="meta")
            else:
                yield weight.detach().full_tensor()

    def _wait_for(self, job: int) -> None:
        if self._closed:
            raise UsageError(
                "the model is sharded, and its run is over; rl-core export and load_policy read "
                "it from a checkpoint"
            )
        self._lockstep.wait_for(job)

    def _stand_in(self, job: int) -> None:
        if job < _LEARN:
            with self._turn(job), torch.no_grad():
                self._idle_pass()
        elif job == _LEARN:
            with self._learning():
                self._idle_pass()
        elif job == _RELEASE:
            self._release()
        else:
            for _ in self._gather(job):
                pass

    def _idle_pass(self) -> None:
        token = torch.zeros(1, 1, dtype=torch.int64, device=self._device)
        with self._backbone.autocast():
            self._root(input_ids=token, attention_mask=token + 1, use_cache=False)

    @contextlib.contextmanager
    def _turn(self, weights: int) -> Iterator[None]:
        self._show(weights)
        self._in_turn = True
        try:
            with torch.inference_mode(False):
                yield
        except Exception:  # the probe tries passes that a model may refuse, on all ranks alike
            self._root.reset_iter_state()
            raise
        finally:
            self._in_turn = False

    @contextlib.contextmanager
    def _learning(self) -> Iterator[list[tuple[Tensor, Tensor]]]:
        """As `learning`. The backward pass always runs from the logits to the embeddings."""
        pairs: list[tuple[Tensor, Tensor]] = []
        zero = torch.zeros((), device=self._device, requires_grad=True)
        with self._turn(_FORWARD), torch.enable_grad():
            with (
                self._root.get_input_embeddings().register_forward_hook(lambda *x: x[2] + zero),
                self._root.register_forward_hook(
                    lambda *x: pairs.append((x[2].logits, torch.zeros_like(x[2].logits)))
                ),
            ):
                yield pairs
            live = [(x, gradient) for x, gradient in pairs if x.requires_grad]
            outputs, gradients = zip(*live, strict=True)
            torch.autograd.backward(outputs, gradients)

    def _before_any_pass(self, *_: object) -> None:
        """Lets a user's code call the model itself, as `generate` does."""
        if self._in_turn:
            return
        if torch.is_grad_enabled():
            raise UsageError("a sharded model gives gradients only through the module's get_dist")
        self._wait_for(self._wanted)
        self._show(self._wanted)

    def _before_state(self, *_: object) -> None:
        self._release_now()

    def _release_now(self) -> None:
        if self._holds_root or self._shown:
            self._wait_for(_RELEASE)
            self._release()

    @property
    def _holds_root(self) -> bool:
        return not distributed.is_sharded(self._backbone.head.weight)

    def _release(self) -> None:
        self._show(_FORWARD)
        self._root.reshard()

    @torch.no_grad()
    def _show(self, weights: int) -> None:
        """Swap a snapshot with the model's shards, or back. Autograd must not count this."""
        if weights == self._shown:
            return
        self._root.reshard()
        for snapshot in filter(None, (self._shown, weights)):
            for own, kept in zip(self._trained_parts(), self._snapshots[snapshot], strict=True):
                spare = own.clone()
                own.copy_(kept)
                kept.copy_(spare)
        self._shown = weights

    def _trained_parts(self) -> list[Tensor]:
        return [x.detach().to_local().data for x in self.weights if x.requires_grad]


def _bytes(module: nn.Module) -> int:
    return sum(x.numel() * x.element_size() for x in module.parameters())


def _with_weights(model: PreTrainedModel, weights: list[Tensor]) -> PreTrainedModel:
    """A copy of the model that has these in place of its parameters."""
    pairs = zip(model.parameters(), weights, strict=True)
    return copy.deepcopy(model, {id(x): nn.Parameter(new, x.requires_grad) for x, new in pairs})
