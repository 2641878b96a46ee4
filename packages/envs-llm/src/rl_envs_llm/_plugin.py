import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rl_core import Component, Run, WriteError, hookimpl

_COMPONENTS = [
    (
        "command",
        "search",
        "._search.command:main",
        "Search a language model's tree of continuations.",
    ),
    ("env", "llm-hashing", ":LLMHashingEnv", "Token chains, each with an id of its own."),
    ("env", "prompts", ":PromptEnv", "Your prompts, with a reward for each completion."),
    (
        "env",
        "demonstrations",
        "._finetune.demonstrations:DemonstrationEnv",
        "Your prompts, with completions to imitate.",
    ),
    (
        "env",
        "preferences",
        "._finetune.demonstrations:PreferenceEnv",
        "Your prompts, with a chosen and a rejected answer.",
    ),
    ("loss", "gkd", ":GKDLoss", "Distil a teacher language model, on samples or on data."),
    ("module", "causal-lm", ":CausalLM", "A Hugging Face causal language model."),
    ("collector", "completions", ":CompletionCollector", "A group of completions of each prompt."),
    (
        "collector",
        "branching",
        "._finetune.collector:BranchingCollector",
        "Completions that fork on the way.",
    ),
    (
        "collector",
        "demonstrations",
        "._finetune.collector:DemonstrationCollector",
        "Rows of written completions.",
    ),
    ("reward", "classifier", "._rewards.classifier:Classifier", "A reward model's logit."),
    ("reward", "match", "._finetune.tasks:Match", "1 if the completion gives the expected answer."),
    (
        "prompts",
        "lastword",
        "._finetune.tasks:lastword",
        "Lists of words, whose last is the answer.",
    ),
    ("prompts", "secrets", "._finetune.tasks:secrets", "Ask what is in one of two containers."),
    ("environment", "secrets", "._finetune.tasks:Secrets", "Opens the container that is named."),
]
_RECIPES = {
    "lastword-grpo": "GRPO teaches distilgpt2 to name a list's last word, in minutes on a CPU.",
    "lastword-ppo": "The same task by PPO, with a value head.",
    "lastword-sft": "The same task from written answers, as a warm start.",
    "lastword-dpo": "The same task by DPO, from a right and a wrong answer.",
    "secrets-grpo": "Two turns: distilgpt2 learns to open a container and say what is in it.",
    "chat-grpo": "GRPO with LoRA teaches SmolLM2-135M-Instruct to answer in one word.",
    "chat-gkd": "Distillation teaches SmolLM2-135M to answer as its chat model does.",
}
_MODEL = {"model": "distilbert/distilgpt2"}
_EXAMPLES: dict[str, dict[str, Any]] = {  # for `rl-core check-plugin`
    "llm-hashing": {"vocab_size": 9, "max_length": 8, "reset": {"observation": [[1, 2], [3, 4]]}},
    "prompts": {
        "module": {"name": "causal-lm", **_MODEL},
        "prompts": [{"prompt": "One two"}, {"prompt": "Three"}],
        "reward": lambda completion: len(completion),
        "max_new_tokens": 5,
    },
    "demonstrations": {
        "module": {"name": "causal-lm", **_MODEL},
        "prompts": [{"prompt": "One two", "completion": " three"}],
    },
    "preferences": {
        "module": {"name": "causal-lm", **_MODEL},
        "prompts": [{"prompt": "One two", "chosen": " three", "rejected": " four"}],
    },
    "causal-lm": {**_MODEL, "env": {"name": "llm-hashing", "vocab_size": 50_257}},
}


@hookimpl
def rl_components() -> list[Component]:
    return [
        *(
            Component(kind, name, f"rl_envs_llm{to}", text, example=_example(kind, name))
            for kind, name, to, text in _COMPONENTS
        ),
        *(
            Component("recipe", name, f"rl_envs_llm:recipes/{name}.toml", text)
            for name, text in _RECIPES.items()
        ),
    ]


def _example(kind: str, name: str) -> dict[str, Any]:
    return _EXAMPLES.get(name, {}) if kind in ("env", "module") else {}


@hookimpl
def rl_run_start(run: Run) -> None:
    """A new run must not replace a model that it did not write, such as the one it starts from."""
    for final in (run.directory / name for name in _folders(run)):
        if not run.frames and (final.is_file() or any(final.glob("*"))):
            raise WriteError(f"the trained model would overwrite {final}; choose another --out")


@hookimpl
def rl_run_end(run: Run) -> None:
    """Leave a trained language model in the run's folder, in the form `from_pretrained` reads."""
    for name, write in _folders(run).items() if run.frames else ():
        final, new = run.directory / name, run.directory / f"{name}.new"
        try:
            shutil.rmtree(new, ignore_errors=True)
            write(new)
            if any((final / x).exists() for x in ("config.json", "adapter_config.json")):
                shutil.rmtree(final)  # from before the run was resumed
            new.replace(final)
        except Exception as error:  # transformers and peft fail in their own ways
            shutil.rmtree(new, ignore_errors=True)
            reason = getattr(error.__cause__ or error, "strerror", None) or error
            raise WriteError(f"cannot write {final}: {reason}") from error


def _folders(run: Run) -> dict[str, Callable[[Path], None]]:
    return getattr(run.components["module"], "saved_folders", dict)()
