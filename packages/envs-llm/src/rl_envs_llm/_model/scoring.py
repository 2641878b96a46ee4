"""A batch of completions, as a tree that the model computes."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from rl_core import UsageError
from rl_core.batch import to_device
from rl_envs_llm._chains import token_chains
from rl_envs_llm._model import experts, probe
from rl_envs_llm._model.backbone import Backbone, Ints
from rl_envs_llm._model.sharded_walk import walk_for
from rl_envs_llm._model.tree import Tree

KEYS = ("observation", "attention_mask", "completion_length", "acted", "rewind", "written")
"""The entries that it reads, besides `action`."""


class Completions(NamedTuple):
    """A batch on the host: each row's prompt, and the `[rows, time]` entries of its steps."""

    prompts: list[Ints]
    action: Ints
    rewind: Ints
    scored: Ints
    written: Ints

    def tree(self, *, share: bool = True, whole: bool = False) -> tuple[Tree, Ints]:
        """The prefixes that scored steps follow, and the node that each step follows, or -1.

        A row is one chain until it rewinds. `whole` chains have their last scored token too.
        """
        chains, places = [], []
        for row in np.flatnonzero(self.scored.any(1)):
            chain, starts = self.prompts[row], np.union1d([0], np.flatnonzero(self.rewind[row]))
            for start, stop in itertools.pairwise([*starts, self.action.shape[1]]):
                kept = len(chain) - self.rewind[row, start]
                chain = np.r_[chain[:kept], self.action[row, start:stop]]
                if len(steps := np.flatnonzero(self.scored[row, start:stop])):
                    chains.append(chain[: kept + steps[-1] + whole])
                    places.append((row, start + steps, kept + steps - 1))
        tree, nodes = Tree(chains, share=share), np.full(self.action.shape, -1)
        for (row, steps, depths), path in zip(places, tree.paths, strict=True):
            nodes[row, steps] = path[depths]
        return tree, nodes


class Computed(NamedTuple):
    """The head's input after each prefix, each step's row of that or -1, and the experts' loss."""

    hidden: Tensor
    rows: Ints
    balancing_loss: Tensor | None = None


def read(td: TensorDictBase) -> Completions:
    prompt, action = td["observation"], td["action"]
    if td.ndim != 1 or prompt.ndim != 2 or action.ndim != 2:
        raise UsageError(
            "a language model trains on [rows] of prompts [rows, length] and actions "
            f"[rows, time], as the collector 'completions' gives; not {list(td.batch_size)} "
            f"of {list(prompt.shape)} and {list(action.shape)}"
        )
    td = to_device(td.select("action", *KEYS, strict=False), "cpu")
    prompt, action = td["observation"].long(), td["action"].long()
    mask = token_chains.read_mask(td.get("attention_mask", None), prompt)
    for row in (~mask.any(1)).nonzero()[:1, 0].tolist():
        raise UsageError(f"the prompt of row {row} is empty")
    scored = torch.ones_like(action, dtype=torch.bool)
    if "completion_length" in td:
        scored = scored.cumsum(1) <= td["completion_length"].reshape(-1, 1)
    if "acted" in td:
        scored = scored & td["acted"].reshape(scored.shape).bool()
    prompts = [row[real] for row, real in zip(prompt.numpy(), mask.numpy(), strict=True)]
    rewind = td.get("rewind", torch.zeros_like(action))
    written = td.get("written", torch.zeros_like(scored))
    return Completions(prompts, *(x.numpy() for x in (action, rewind, scored, written)))


def compute(
    backbone: Backbone, batch: Completions, *, share: bool, budget: int | None, balance: bool
) -> Computed:
    """Run the model over a batch. To `balance` the experts, every token's route is needed."""
    sharing = (probe.sharing(backbone, "training") if share else None) or "chains"
    tree, nodes = batch.tree(share=sharing != "chains", whole=balance)
    if not len(tree):
        return Computed(backbone.zeros(0, backbone.hidden_size).requires_grad_(), nodes)
    context = getattr(backbone.config, "max_position_embeddings", None)
    if context and tree.depth.max() >= context:
        name = type(backbone.model).__name__
        raise UsageError(f"a chain is past {name}'s context of {context:,}; set env.max_length")
    wanted = np.arange(len(tree)) if balance else np.unique(nodes[nodes >= 0])
    rows = np.where(nodes >= 0, np.searchsorted(wanted, nodes), -1)
    output = walk_for(backbone)(backbone, tree, wanted, sharing, budget, balance)()
    if not balance:
        return Computed(output, rows)
    hidden, routes = output.tensor_split([backbone.hidden_size], 1)
    (counts,) = backbone.upload(np.bincount(np.concatenate(tree.paths)))
    loss = experts.balancing_loss(routes, counts)
    return Computed(hidden.to(backbone.head.weight.dtype), rows, loss)
