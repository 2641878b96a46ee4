"""The command `search`. It imports torch only once its arguments have parsed."""

import argparse
from pathlib import Path

import rl_envs_llm
from rl_core import Options, UsageError, running_user_code

_METHODS = {"beam": "beam_search", "best-of-n": "best_of_n", "mcts": "mcts"}
_OWN: dict[str, list[tuple[str, type, str]]] = {
    "beam": [("--num-beams", int, "how many chains to keep (default: 4)")],
    "best-of-n": [
        ("--n", int, "how many completions to sample (default: 16)"),
        ("--temperature", float, "for sampling (default: 1)"),
        ("--seed", int, "seeds the sampling (default: 0)"),
    ],
    "mcts": [
        ("--simulations", int, "how many completions to try (default: 32)"),
        ("--branching", int, "how many of the likeliest tokens a node has (default: 4)"),
        ("--exploration", float, "the weight of little-tried branches (default: 2)"),
    ],
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "rl-core search", description=main.__doc__, argument_default=argparse.SUPPRESS
    )
    add, switch = parser.add_argument, argparse.BooleanOptionalAction
    add("--model", required=True, metavar="NAME", help="a Hugging Face name, a folder or a run")
    add("--prompt", required=True, metavar="TEXT")
    add("--method", choices=list(_METHODS), default="beam", help="(default: beam)")
    add("--max-new-tokens", type=int, metavar="N", help="the longest completion (default: 16)")
    add("--reward", metavar="FILE.py:FUNCTION", help="score by this, not by log-probability")
    add(
        "--length-penalty",
        type=float,
        metavar="X",
        help="score is log-prob / length^X (default: 1)",
    )
    add("--chat", action=switch, help="use the chat template (default: if there is one)")
    add("--cache-mb", type=float, metavar="N", help="the most KV cache to hold (default: 1024)")
    add("--device", default="cpu", help="where to run the model (default: cpu)")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="(default: float32)")
    add(
        "--trust-remote-code", action="store_true", default=False, help="let the model run its code"
    )
    add("--top", type=int, default=5, metavar="N", help="how many chains to show (default: 5)")
    add("--json", action="store_true", default=False, help="print JSON, with every chain and node")
    add("--save", type=Path, default=None, metavar="FILE", help="also write the forest")
    for method, flags in _OWN.items():
        group = parser.add_argument_group(f"with --method {method}")
        for flag, kind, text in flags:
            group.add_argument(flag, type=kind, metavar="N" if kind is int else "X", help=text)
    return parser


def main(argv: list[str]) -> None:
    """Search a language model's continuations of a prompt; show the tree and the best chains."""
    options = vars(_parser().parse_args(argv))
    method, top, as_json, save = (options.pop(key) for key in ("method", "top", "json", "save"))
    for owner, flags in _OWN.items():
        for flag, *_ in flags:
            if owner != method and flag[2:].replace("-", "_") in options:
                raise UsageError(f"{flag} goes with --method {owner}, not {method}")
    if top < 1:
        raise UsageError(f"--top must be at least 1, not {top}")
    if not options["prompt"].strip():
        raise UsageError("the prompt is empty")
    if save and (save.is_dir() or not save.parent.is_dir()):
        raise UsageError(f"cannot write {save}: name a file in a folder that exists")

    from rl_envs_llm._search import show
    from rl_envs_llm._search.state import Search

    search = getattr(rl_envs_llm, _METHODS[method])
    loading = {key: options.pop(key) for key in ("model", "device", "dtype", "trust_remote_code")}
    for target in (search, Search):  # before the wait for the model
        own = Options(target)
        own.check({key: x for key, x in options.items() if key in own}, owner="search")
    with running_user_code(prints_to_stderr=as_json):
        model = rl_envs_llm.CausalLM(**loading)
        result = search(model, **options)
    if save:
        result.forest.save(save)
    if as_json:
        show.print_json(result, model.tokenizer)
    else:
        show.print_tree(result, model.tokenizer, options["prompt"], top)
