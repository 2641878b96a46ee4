"""Layers and weights that are added, replaced, frozen or thawed after a recipe has built them.

A checkpoint describes such changes as plain data, so that whoever builds the recipe again can make
them too, before the weights are loaded. Each layer is a dict with one of these keys:

- "was": the path at which the recipe built it.
- "class": the name of its class, if it is new. No constructor is run for it.
- "same": the path at which a new layer was described before.

A layer that is new or changed also has all its "layers", and those of its "tensors" and
"attributes" that are new or changed.
"""

import ast
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.nn.utils import parametrize

from rl_core import UsageError, refuse
from rl_train._recipe.layer_info import TensorInfo, add_tensor, has_tensor, literals, tensor_infos
from rl_train._recipe.origin import Origin
from rl_train._torch import own_layers, own_tensors

Description = dict[str, Any]


class _AsBuilt(NamedTuple):
    path: str
    layers: dict[str, nn.Module]
    tensors: dict[str, TensorInfo]
    attributes: dict[str, str | None]
    lazy: set[str]
    """The names of its tensors and layers that get their sizes, and may be remade, when called."""
    frozen: bool


class Growth:
    """Notes the module and the losses as they are built, and describes how they have changed."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._networks: dict[str, nn.Module] = {}
        self._built: dict[nn.Module, _AsBuilt] = {}
        self._checked: list[tuple[nn.Module, int]] = []  # each layer, and its count of attributes

    def note(self, name: str, network: nn.Module) -> None:
        """Note a network as it was built, before anything changes it. The module must be first."""
        known = {layer for earlier in self._networks.values() for layer in earlier.modules()}
        self._networks[name] = network
        for path, layer in network.named_modules(prefix=name):
            if layer not in known:
                layers, tensors = own_layers(layer), own_tensors(layer)
                lazy = {key for key, (x, _) in tensors.items() if x is not None and is_lazy(x)}
                lazy |= {key for key, x in layers.items() if any(map(is_lazy, x.parameters()))}
                infos = tensor_infos(layer), literals(layer)
                self._built[layer] = _AsBuilt(path, layers, *infos, lazy, _is_frozen(layer))

    def check(self) -> None:
        """Refuse a change that could not be made again, before a batch is trained with it."""
        every = (layer for network in self._networks.values() for layer in network.modules())
        layers = [(layer, len(vars(layer))) for layer in every]
        if layers != self._checked:
            self._refuse_replaced_networks()
            self._refuse_hooked_weights()
            self.describe(refusing=True)
            self._checked = layers

    def describe(self, *, refusing: bool = False) -> dict[str, Description]:
        """The networks that have changed, by name."""
        seen: dict[nn.Module, str] = {}
        described = {name: self._describe(x, name, seen) for name, x in self._networks.items()}
        for layer, path in seen.items() if refusing else ():
            if layer not in self._built:
                self._refuse_if_indescribable(layer, path)
        return {name: layer for name, layer in described.items() if "layers" in layer}

    def repeat(self, described: Mapping[str, Description], *, freezing: bool = False) -> None:
        """Make the described changes again, in those of the networks that have been noted.

        Args:
            described: What `describe` gave.
            freezing: Also freeze and thaw the weights that are there already.
        """
        places = {
            path: layer
            for name, network in self._networks.items()
            for path, layer in network.named_modules(prefix=name, remove_duplicate=False)
        }
        made: dict[str, nn.Module] = {}
        for name, root in ((k, x) for k, x in described.items() if k in self._networks):
            # A network that was built by hand may be the very one that has grown.
            if not all(_fits(places.get(path), layer) for path, layer in _changed(root, name)):
                self._remake(root, name, places, made)
            for path, layer in _changed(root, name):
                network = self._networks[name].get_submodule(path[len(name) + 1 :])
                for key, text in layer["attributes"].items():
                    vars(network)[key] = ast.literal_eval(text)
                for key, info in layer["tensors"].items():
                    if freezing and info and "trains" in info:
                        getattr(network, key).requires_grad_(info["trains"])

    def _describe(self, layer: nn.Module, path: str, seen: dict[nn.Module, str]) -> Description:
        built = self._built.get(layer)
        if layer in seen:
            return {"was": built.path} if built else {"same": seen[layer]}
        seen[layer] = path
        layers = {
            name: {"was": self._built[built.layers[name]].path}
            if built and self._remakes_itself(built, name, child)
            else self._describe(child, f"{path}.{name}", seen)
            for name, child in own_layers(layer).items()
            if not (built and self._is_helper_of_loss(built, name, child))
        }
        attributes = {name: text for name, text in literals(layer).items() if text}
        if built is None:
            infos = {"tensors": tensor_infos(layer, unsaved=True), "attributes": attributes}
            return {"class": self._origin.name(type(layer)), "layers": layers, **infos}
        now = dict.fromkeys(built.tensors) | tensor_infos(layer)
        tensors = {
            k: x for k, x in now.items() if x != built.tensors.get(k) and k not in built.lazy
        }
        as_built = [(name, {"was": self._built[x].path}) for name, x in built.layers.items()]
        if not tensors and list(layers.items()) == as_built:
            return {"was": built.path}
        # A flag that says whether a layer has been made must come along with that layer.
        has_grown = layers.keys() != built.layers.keys() or tensors.keys() - built.tensors.keys()
        attributes = {
            k: x for k, x in attributes.items() if has_grown and x != built.attributes.get(k)
        }
        return {"was": built.path, "layers": layers, "tensors": tensors, "attributes": attributes}

    def _remakes_itself(self, parent: _AsBuilt, name: str, child: nn.Module) -> bool:
        """A lazy network may once it knows its sizes, and a loss's target follows its source."""
        if child is not parent.layers.get(name):
            return name in parent.lazy
        in_loss = parent.path in self._networks and not self._built[child].path.startswith("module")
        return in_loss and self._built[child].frozen and _is_frozen(child)

    def _is_helper_of_loss(self, parent: _AsBuilt, name: str, child: nn.Module) -> bool:
        """A loss may make a layer with no weights when it first needs one, as TorchRL's do."""
        is_added = parent.path in self._networks.keys() - {"module"} and name not in parent.layers
        new = (layer for layer in child.modules() if layer not in self._built)
        return is_added and not any([*layer.parameters(recurse=False)] for layer in new)

    def _refuse_hooked_weights(self) -> None:
        """Pruning and its kin put a hook in a weight's place, and no data describes a hook."""
        for layer, built in self._built.items():
            for name in (x for x in built.tensors if isinstance(vars(layer).get(x), Tensor)):
                refuse(
                    f"{built.path}.{name} was replaced by a hook's result after the run was built, "
                    "and could not be loaded again; use torch.nn.utils.parametrize"
                )

    def _refuse_if_indescribable(self, layer: nn.Module, path: str) -> None:
        faults = [f"its {key!r} is no plain value" for key, x in literals(layer).items() if not x]
        if self._origin.name(type(layer)) is None:
            faults = [f"its class, {type(layer).__name__}, cannot be imported by name"]
        for fault in faults[:1]:
            refuse(
                f"the layer {path} was added after the run was built, and could not be loaded "
                f"again, since {fault}; build it in __init__, frozen if it is to train only later"
            )

    def _refuse_replaced_networks(self) -> None:
        """A loss keeps the networks that it was given, whatever the module puts in their place."""
        module, *losses = self._networks.values()
        learning = {layer for loss in losses for layer in loss.modules()}
        for name, before in self._built[module].layers.items():
            if before in learning and own_layers(module).get(name) not in learning:
                refuse(
                    f"the module's {name} was replaced, but the loss still trains the old one; "
                    "replace the layers inside it instead"
                )

    def _remake(
        self,
        layer: Description,
        path: str,
        places: Mapping[str, nn.Module],
        made: dict[str, nn.Module],
    ) -> nn.Module:
        if "same" in layer:
            return made[layer["same"]]
        if "class" in layer:
            network = made[path] = self._empty(layer["class"], path)
        elif layer["was"] in places:
            network = places[layer["was"]]
        else:
            raise UsageError(f"the run changed {layer['was']}, which this recipe does not build")
        if "layers" not in layer:
            return network
        device = next(self._networks["module"].parameters()).device
        children = {
            k: self._remake(x, f"{path}.{k}", places, made) for k, x in layer["layers"].items()
        }
        parametrized = own_layers(children.get("parametrizations", nn.Module()))
        for name, chain in parametrized.items():
            _parametrize(network, name, chain)
        for name in own_layers(network):
            delattr(network, name)
        for name, child in children.items():
            setattr(network, name, child)
        for name, info in layer["tensors"].items():
            if name not in parametrized and (
                "class" in layer or not has_tensor(network, name, info)
            ):
                add_tensor(network, name, info, device)
        return network

    def _empty(self, name: str | None, path: str) -> nn.Module:
        kind = name and self._origin.load("layer", name)
        if not (isinstance(kind, type) and issubclass(kind, nn.Module)):
            raise UsageError(f"the layer {path}, which was added in training, cannot be made again")
        layer = kind.__new__(kind)
        nn.Module.__init__(layer)
        return layer


def _parametrize(layer: nn.Module, name: str, chain: nn.Module) -> None:
    """Have torch compute this weight, and hand the old one on, since an optimiser may hold it."""
    if not parametrize.is_parametrized(layer, name):
        parametrize.register_parametrization(layer, name, nn.Identity())
    original = getattr(layer.get_submodule(f"parametrizations.{name}"), "original", None)
    if original is not None and hasattr(chain, "original"):
        chain.original = original


def _is_frozen(network: nn.Module) -> bool:
    return {weight.requires_grad for weight in network.parameters()} == {False}


def _changed(layer: Description, path: str) -> Iterator[tuple[str, Description]]:
    """The layers that are new or changed, each with its path."""
    if "layers" in layer:
        yield path, layer
        for name, child in layer["layers"].items():
            yield from _changed(child, f"{path}.{name}")


def _fits(network: nn.Module | None, layer: Description) -> bool:
    """Whether this has the layers and tensors that are described."""
    if network is None or list(own_layers(network)) != list(layer["layers"]):
        return False
    is_of_class = "class" not in layer or str(layer["class"]).endswith(
        f":{type(network).__qualname__}"
    )
    own = {k: x for k, x in layer["tensors"].items() if not parametrize.is_parametrized(network, k)}
    return is_of_class and all(has_tensor(network, name, info) for name, info in own.items())
