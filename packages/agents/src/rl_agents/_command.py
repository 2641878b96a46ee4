"""The command `serve`. It imports torch only once its arguments have parsed."""

import argparse
import contextlib
import os
import signal
import threading

import rl_agents
import rl_envs_llm
from rl_core import printable

KEY_VARIABLE = "RL_CORE_API_KEY"


def _parser() -> argparse.ArgumentParser:
    epilog = f"A client's key is {KEY_VARIABLE}, or else a new one that is printed."
    parser = argparse.ArgumentParser("rl-core serve", description=main.__doc__, epilog=epilog)
    add = parser.add_argument
    add("model", metavar="RUN", help="a run, a model's folder or a Hugging Face name")
    add("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    add("--port", type=int, default=8000, metavar="N", help="0 for any (default: 8000)")
    add("--adapters", action="store_true", help="let a trainer load its LoRA adapters")
    add("--batch-size", type=int, default=64, metavar="N", help="calls at once (default: 64)")
    add("--chat-template", metavar="FILE", help="a Jinja file, in place of the model's template")
    add("--device", default="cpu", help="where to run the model (default: cpu)")
    add("--dtype", choices=["float32", "bfloat16"], default="float32", help="(default: float32)")
    add("--trust-remote-code", action="store_true", help="let the model run its code")
    return parser


def main(argv: list[str]) -> None:
    """Offer a language model at an OpenAI-compatible endpoint, until it is interrupted."""
    options = vars(_parser().parse_args(argv))
    name, key = options.pop("model"), os.environ.get(KEY_VARIABLE)
    loading = {x: options.pop(x) for x in ("chat_template", "device", "dtype", "trust_remote_code")}
    model = rl_envs_llm.CausalLM(name, evaluation=True, **loading)
    with rl_agents.ModelServer(model, name=name, api_key=key, **options) as server:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        shown = f"that in {KEY_VARIABLE}" if key else server.api_key
        print(f"Serving {printable(name)} at {server.url}\nThe API key is {shown}", flush=True)
        with contextlib.suppress(KeyboardInterrupt):
            threading.Event().wait()
