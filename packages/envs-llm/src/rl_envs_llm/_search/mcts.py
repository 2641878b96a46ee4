"""Monte Carlo tree search."""

import math
from dataclasses import dataclass, field
from typing import Annotated, Any

from annotated_types import Interval

from rl_core import checked
from rl_envs_llm._search.state import Model, Search, SearchResult, Tokens


@dataclass(slots=True)
class _Node:
    token: int
    log_prob: float  # of the completion so far
    prior: float
    children: list["_Node"] = field(default_factory=list)
    open: int = 1  # how many leaves below are still to be tried
    visits: int = 0  # those still under way included
    scored: int = 0
    total: float = 0.0


@checked
def mcts(
    model: Model,
    prompt: Any,
    *,
    simulations: Annotated[int, Interval(ge=1, le=100_000)] = 32,
    branching: Annotated[int, Interval(ge=1, le=1024)] = 4,
    exploration: Annotated[float, Interval(ge=0, le=1000)] = 2.0,
    parallel: Annotated[int, Interval(ge=1, le=64)] = 4,
    **options: Any,
) -> SearchResult:
    """Try the branches that scored well or are likely and little tried, each to its end.

    A simulation descends by the largest Q + exploration * P * sqrt(N) / (1 + n) (Silver et al.
    2017, arXiv:1712.01815): Q is a child's mean score, scaled to the range of the scores so far,
    P its share of its siblings' probability, n its visits and N its parent's. From a leaf it
    decodes greedily. Every simulation finds a new completion, until none is left.

    Args:
        model: As for `beam_search`, from which `max_new_tokens` and the later options apply too.
        prompt: A string, or a list of chat messages.
        simulations: How many completions to try.
        branching: How many of the likeliest tokens a node may continue with.
        exploration: How much a likely, little-tried branch counts against a good score.
        parallel: How many simulations go through the model together.
    """
    search = Search(model, prompt, **options)
    root, low, high = _Node(-1, 0.0, 1.0), math.inf, -math.inf
    while root.open and root.visits < simulations:
        count = min(parallel, search.batch_size, root.open, simulations - root.visits)
        paths = [_select(root, exploration, low, high) for _ in range(count)]
        while going := [path for path in paths if not search.is_over(_tokens(path))]:
            top = search.log_probs([_tokens(path) for path in going])
            top_values, top_tokens = top.topk(min(branching, top.shape[1]))
            for path, *best in zip(going, top_tokens.tolist(), top_values.tolist(), strict=True):
                _expand(path, *best)
        scores = search.finish(list(map(_tokens, paths)), [path[-1].log_prob for path in paths])
        low, high = min(low, *scores), max(high, *scores)
        for path, score in zip(paths, scores, strict=True):
            for node in path:
                node.scored += 1
                node.total += score
    return search.result()


def _tokens(path: list[_Node]) -> Tokens:
    return tuple(node.token for node in path[1:])


def _select(root: _Node, exploration: float, low: float, high: float) -> list[_Node]:
    """The path to a leaf, which is claimed so that no other simulation takes it."""

    def promise(child: _Node) -> float:
        parent = path[-1]
        known = child if child.scored else parent  # an untried child is as good as its parent
        quality = (known.total / known.scored - low) / (high - low) if high > low else 0.0
        return quality + exploration * child.prior * math.sqrt(parent.visits) / (1 + child.visits)

    path = [root]
    while path[-1].children:
        path.append(max((child for child in path[-1].children if child.open), key=promise))
    for node in path:
        node.open -= 1
        node.visits += 1
    return path


def _expand(path: list[_Node], tokens: list[int], log_probs: list[float]) -> None:
    """Give the last node these children, likeliest first, and go on to the first."""
    leaf, mass = path[-1], sum(map(math.exp, log_probs))
    leaf.children = [
        _Node(token, leaf.log_prob + log_prob, math.exp(log_prob) / mass)
        for token, log_prob in zip(tokens, log_probs, strict=True)
        if log_prob > -math.inf
    ]
    for node in path:
        node.open += len(leaf.children) - 1
    path.append(leaf.children[0])
    path[-1].open, path[-1].visits = 0, 1
