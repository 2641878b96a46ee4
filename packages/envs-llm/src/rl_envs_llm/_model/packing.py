"""One forward pass over some nodes of a tree."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rl_envs_llm._model.backbone import Backbone, Ints, Mask
from rl_envs_llm._model.tree import Tree

if TYPE_CHECKING:
    from transformers import Cache


def can_pack(backbone: Backbone) -> bool:
    """Whether all that the model's tokens learn of each other passes a mask that we can give."""
    from rl_envs_llm._model import kv_cache

    return (
        backbone.model.is_backend_compatible()
        and backbone.config._attn_implementation in ("sdpa", "eager")
        and kv_cache.windows(backbone.config) is not None
    )


def packed_size(backbone: Backbone) -> int:
    """The most nodes to pack. Attention between all of them then costs a fraction of the rest."""
    return max(1024, backbone.hidden_size)


def run_packed(
    backbone: Backbone, tree: Tree, nodes: Ints, cache: Cache | None, with_routes: bool = False
) -> Tensor:
    """The `[nodes, size]` inputs of the head. `cache` holds the nodes' ancestors, in order."""
    read = np.concatenate([tree.ancestors(nodes), nodes])
    tokens, keys, depth, end = backbone.upload(
        tree.tokens[nodes], read, tree.depth[read], tree.end[read]
    )
    own = slice(-len(nodes), None)
    visible = (keys <= keys[own, None]) & (keys[own, None] < end)
    mask = by_layer_type(backbone, visible[None], depth, depth[own, None])
    return backbone.hidden(tokens[None], mask, depth[None, own], cache, with_routes)[0]


def run_rows(
    backbone: Backbone,
    tree: Tree,
    rows: list[range],
    cache: Cache | None,
    with_routes: bool = False,
) -> Tensor:
    """The head's inputs for runs of nodes that start at one depth, under the model's own mask."""
    lengths, width = np.array([[len(row)] for row in rows]), max(map(len, rows))
    # Nothing real can see the padding on the right, so it may repeat a token and needs no mask.
    columns = np.arange(width)
    nodes = np.array([[row.start] for row in rows]) + np.minimum(columns, lengths - 1)
    tokens, positions, real = backbone.upload(
        tree.tokens[nodes], tree.depth[nodes], np.flatnonzero(columns < lengths)
    )
    mask = tokens.new_ones(len(rows), int(tree.depth[rows[0].start]) + width)
    hidden = backbone.hidden(tokens, mask, positions, cache, with_routes).flatten(0, 1)
    return hidden if len(real) == len(hidden) else hidden[real]


def by_layer_type(backbone: Backbone, visible: Tensor, key_depth: Tensor, depth: Tensor) -> Mask:
    """An additive mask for each type of layer, from which `[rows, queries, keys]` are `visible`.

    A window is measured along the query's chain.
    """
    from rl_envs_llm._model import kv_cache

    dtype, masks = backbone.model.get_input_embeddings().weight.dtype, {}
    for kind, window in (kv_cache.windows(backbone.config) or {}).items():
        seen = visible & (key_depth > depth - window) if window else visible
        mask = torch.full_like(seen, torch.finfo(dtype).min, dtype=dtype)
        masks[kind] = mask.masked_fill_(seen, 0).unsqueeze(1)
    return masks if len(masks) > 1 else next(iter(masks.values()))
