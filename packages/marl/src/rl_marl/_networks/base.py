"""Any network, for several agents at once."""

import copy
import textwrap
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.parameter import is_lazy


class MultiAgentNetBase(nn.Module):
    """Runs one network for each agent, or one for all. Subclasses write `_build_single_net`.

    Unless parameters are shared, each one of `net` has an extra first axis with an entry for each
    agent, and all agents run as one batched operation. `apply` and `reset_parameters` treat each
    agent's network as the ordinary one that it stands for.

    Args:
        n_agents: How many agents.
        centralized: Each agent's network sees the inputs of all agents, joined along the axis
            that follows the agent axis. It is also spelt `centralised`.
        share_params: All agents use the same weights.
        agent_dim: The inputs' agent axis. The features follow it, so it cannot be the last.
        device: Where to put the parameters.
        **kwargs: For `_build_single_net`.
    """

    def __init__(
        self,
        *,
        n_agents: int,
        centralized: bool | None = None,
        centralised: bool | None = None,
        share_params: bool | None = None,
        agent_dim: int,
        device: torch.device | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__()
        if None not in (centralized, centralised) and centralized != centralised:
            raise ValueError(f"{centralized=} and {centralised=} disagree; give only one")
        centralized = centralised if centralized is None else centralized
        if centralized is None or share_params is None:
            raise TypeError(f"{type(self).__name__} needs both centralized and share_params")
        if n_agents < 1:
            raise ValueError(f"n_agents must be at least 1, not {n_agents}")
        if agent_dim == -1:
            raise ValueError("agent_dim cannot be -1, since the features follow the agent axis")
        self.n_agents, self.agent_dim = n_agents, agent_dim
        self.centralized, self.share_params = centralized, share_params
        self._build_options = kwargs
        nets = self._build(device)
        self._lazy = any(isinstance(module, LazyModuleMixin) for module in nets[0].modules())
        self.net = self._merge(nets, {})

    def _build_single_net(self, *, device: torch.device | str | None, **kwargs: Any) -> nn.Module:
        """A new network for one agent. It must take any batch axes, and may have lazy sizes."""
        raise NotImplementedError

    def _pre_forward_check(self, inputs: Tensor) -> Tensor:
        """Check the inputs further, and join the agents' if the network is centralised."""
        return inputs.flatten(self.agent_dim, self.agent_dim + 1) if self.centralized else inputs

    def forward(self, *inputs: Tensor) -> Tensor:
        x = inputs[0] if len(inputs) == 1 else torch.cat(inputs, -1)
        axis = self.agent_dim + x.ndim * (self.agent_dim < 0)
        if not 0 <= axis < x.ndim - 1 or x.shape[axis] != self.n_agents:
            raise ValueError(
                f"expected an input with {self.n_agents} agents on axis {self.agent_dim}, "
                f"but its shape is {list(x.shape)}"
            )
        x = self._pre_forward_check(x)
        if self._lazy:
            self._learn_sizes(x if self.centralized else x.select(axis, 0))
        if not self.share_params:
            return self._each(x, axis)
        out = self.net(x)
        if not self.centralized:
            return out
        return out.unsqueeze(axis).expand(*out.shape[:axis], self.n_agents, *out.shape[axis:])

    def _each(self, x: Tensor, axis: int) -> Tensor:
        """Every agent's own network at once. `vmap` groups convolutions and batches products."""

        def one(state: dict[str, Tensor], x: Tensor) -> Tensor:
            return torch.func.functional_call(self.net, state, (x,))

        in_dims = (0, None if self.centralized else axis)
        return torch.vmap(one, in_dims, axis, randomness="different")(_state(self.net), x)

    def agent_network(self, index: int) -> nn.Module:
        """An ordinary network that is a copy of one agent's."""
        if self._lazy:
            raise RuntimeError("the sizes are not known until the first call")
        net = copy.deepcopy(self.net)
        if not self.share_params:
            for tensor in _state(net).values():
                tensor.data, tensor.grad = tensor.data[index].clone(), None
            for module in net.modules():
                vars(module).pop("reset_parameters", None)
        return net

    def apply(self, fn: Callable[[nn.Module], None]) -> Self:
        if self.share_params or self._lazy:
            return super().apply(fn)
        self._change_each(fn)
        fn(self)
        return self

    def reset_parameters(self) -> None:
        """Start every agent's network afresh, as each of its layers would."""

        def reset(module: nn.Module) -> None:
            getattr(module, "reset_parameters", _already_reset)()

        if self.share_params:
            self.net.apply(reset)
        elif not self._lazy:
            self._change_each(reset)

    @torch.no_grad()
    def _change_each(self, fn: Callable[[nn.Module], None]) -> None:
        net, stacked = self.agent_network(0), _state(self.net)
        for index in range(self.n_agents):
            for name, tensor in _state(net).items():
                tensor.copy_(stacked[name][index])
            for name, tensor in _state(net.apply(fn)).items():
                stacked[name][index] = tensor

    def _build(self, device: torch.device | str | None) -> list[nn.Module]:
        count = 1 if self.share_params else self.n_agents
        nets = [self._build_single_net(device=device, **self._build_options) for _ in range(count)]
        return [net.to(device) for net in nets]

    @torch.no_grad()
    def _merge(self, nets: list[nn.Module], kept: dict[str, Any]) -> nn.Module:
        """The first network with the weights of all. Those in `kept` stay the same objects."""
        net, states = nets[0], [_state(net) for net in nets]
        merged = {}
        for name, tensor in states[0].items():
            if not self.share_params and not is_lazy(tensor):
                tensor.data = torch.stack([state[name] for state in states])
            old = kept.get(name, tensor)
            if old is not tensor and is_lazy(old):
                old.materialize(tensor.shape)
                old.copy_(tensor)
            merged[id(tensor)] = old
        for module in net.modules():
            for name, tensor in _state(module, recurse=False).items():
                setattr(module, name, merged[id(tensor)])
            if not self.share_params and hasattr(module, "reset_parameters"):
                # Its own would take the agent axis for a feature axis, and get the scale wrong.
                vars(module)["reset_parameters"] = _already_reset
        return net

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _learn_sizes(self, x: Tensor) -> None:
        """Fill the lazy parameters in place, so that an optimiser made before still holds them."""
        with torch.inference_mode(False), torch.no_grad():
            nets = [net.to(x.dtype).eval() for net in self._build(x.device)]
            for net in nets:
                net(x)
            self.net = self._merge(nets, _state(self.net)).train(self.training)
        self._lazy = False

    def __repr__(self) -> str:
        names = ("n_agents", "share_params", "centralized", "agent_dim")
        lines = [repr(self.net), *(f"{name}={getattr(self, name)}" for name in names)]
        body = textwrap.indent(",\n".join(lines), "    ")
        return f"{type(self).__name__}(\n{body})"


def _state(net: nn.Module, recurse: bool = True) -> dict[str, Any]:
    return dict([*net.named_parameters(recurse=recurse), *net.named_buffers(recurse=recurse)])


def _already_reset() -> None:
    pass
