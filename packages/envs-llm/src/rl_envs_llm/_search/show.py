"""A search's result on stdout. Text is shown quoted, so no character of it acts on a terminal."""

from __future__ import annotations

import json
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from rl_envs_llm._chains.hashing import hash_name
from rl_envs_llm._search.state import SearchResult

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

FORMAT = 1
_ASCII_GUIDES = str.maketrans("└├│─", "`||-")
_Node = dict[str, Any]


def _nodes(result: SearchResult) -> list[_Node]:
    """The prompt's last node and all below it, parents first."""
    forest = result.forest
    table = forest.lookup(forest.ids)
    table = table[table["depth"] >= forest.lookup(result.root)["depth"]]
    names = ("id", "parent", "token", "visits", "value")
    rows = zip(*(table[name].tolist() for name in names), strict=True)
    return [dict(zip(names, row, strict=True)) for row in rows]


def print_json(result: SearchResult, tokenizer: PreTrainedTokenizerBase) -> None:
    """Print every chain and node. Ids are strings, since some readers would round a number."""
    nodes = [
        {
            **x,
            "id": str(x["id"]),
            "parent": str(x["parent"]),
            "text": tokenizer.decode([x["token"]]),
        }
        for x in _nodes(result)[1:]
    ]
    report = {
        "format": FORMAT,
        "hash": hash_name(result.forest.hashing_module),
        "root": str(result.root),
        "chains": [{**chain._asdict(), "id": str(chain.id)} for chain in result.chains],
        "nodes": nodes,
        "tokens_computed": result.tokens_computed,
        "peak_cache_bytes": result.peak_cache_bytes,
    }
    print(json.dumps(report))


def print_tree(
    result: SearchResult, tokenizer: PreTrainedTokenizerBase, prompt: str, top: int
) -> None:
    console = Console(markup=False, emoji=False, highlight=False)
    nodes, best = _nodes(result), result.chains[:top]
    plain = console.options.ascii_only
    quote = ascii if plain else repr
    console.print(Text(quote(prompt), "bold"), soft_wrap=True)
    for line in _branches(nodes, {chain.id: n for n, chain in enumerate(best, 1)}, tokenizer):
        if plain:
            line = Text(
                line.plain.translate(_ASCII_GUIDES).encode("ascii", "backslashreplace").decode()
            )
        console.print(line, soft_wrap=True)

    table = Table(box=None, pad_edge=False)
    for heading in ("#", "Score", "Log-prob"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("Completion", overflow="fold")
    for rank, chain in enumerate(best, 1):
        table.add_row(str(rank), f"{chain.score:.4g}", f"{chain.log_prob:.2f}", quote(chain.text))
    console.print()
    console.print(table)
    console.print(
        f"\n{len(best):,} of {len(result.chains):,} completions, from a tree of {len(nodes) - 1:,} "
        f"tokens. The model computed {result.tokens_computed:,} tokens, with at most "
        f"{result.peak_cache_bytes / 2**20:,.1f} MiB of cache.",
        style="dim",
    )


def _branches(
    nodes: list[_Node], ranks: dict[int, int], tokenizer: PreTrainedTokenizerBase
) -> list[Text]:
    """The paths to the ranked chains, with a line for each run of tokens between two forks."""
    shown, children = dict(ranks), defaultdict(list)
    for node in reversed(nodes[1:]):
        if node["id"] in shown:  # under the best rank that it leads to
            children[node["parent"]].append(node)
            shown[node["parent"]] = min(shown[node["id"]], shown.get(node["parent"], len(ranks)))

    def below(node: _Node, indent: str, chain: list[int]) -> list[Any]:
        """A node's children as entries of the stack, with the best last."""
        order = sorted(children[node["id"]], key=lambda child: -shown[child["id"]])
        return [(child, indent, child is order[0], chain) for child in order]

    lines, stack = [], below(nodes[0], "", [nodes[0]["token"]])
    while stack:
        node, indent, last, before = stack.pop()
        chain = [*before, node["token"]]
        while len(children[node["id"]]) == 1:
            (node,) = children[node["id"]]
            chain.append(node["token"])
        start, text = tokenizer.decode(before), tokenizer.decode(chain)
        text = text[len(start.rstrip("\N{REPLACEMENT CHARACTER}")) :]
        note = f"  {node['visits']:,} visits, mean {node['value']:.4g}"
        if node["id"] in ranks:
            note = f"  #{ranks[node['id']]}" + (note if node["visits"] > 1 else "")
        guide = indent + ("└─ " if last else "├─ ")
        lines.append(Text.assemble((guide, "dim"), (repr(text), "cyan"), (note, "dim")))
        stack += below(node, indent + ("   " if last else "│  "), chain)
    return lines
