"""The environments of the verifiers library."""

import functools
from collections.abc import Callable
from typing import Any

import openai

import rl_core
from rl_core import UsageError, checked, import_extra, require_trust
from rl_envs_llm import CausalLM, PromptEnv


class VerifiersEnv(PromptEnv):
    """The env `prompts`, with the data, the rollouts and the rubric of a verifiers environment.

    Args:
        id: An installed environment's; or a function that makes one, as in
            "wordle.py:load_environment".
        args: The arguments of its `load_environment`.
        prompts: Not to be set, since they are its dataset.
        agent: Not to be set, since it plays its own episodes.
    """

    @checked
    def __init__(
        self,
        module: CausalLM,
        *,
        id: str | Callable[..., Any],
        args: dict[str, Any] | None = None,
        prompts: None = None,
        agent: None = None,
        **options: Any,
    ) -> None:
        verifiers = import_extra("verifiers", "'verifiers<0.4'")
        if isinstance(id, str) and ":" not in id:
            require_trust(id)
            id = functools.partial(verifiers.load_environment, id)
        make = rl_core.load("environment", id) if isinstance(id, str) else id
        try:
            theirs = make(**args or {})
        except (ValueError, TypeError, RuntimeError, ImportError) as error:
            raise UsageError(f"cannot load the verifiers environment: {error}") from error
        if not hasattr(theirs, "run_rollout"):
            raise UsageError(f"env.id must give a verifiers.Environment, not {theirs!r}")
        if theirs.requires_group_rollouts:
            raise UsageError("this rubric scores whole groups, and episodes are scored one by one")
        if theirs.build_dataset() is None:
            raise UsageError("this verifiers environment has no dataset to train on")
        if theirs.build_eval_dataset() is not None:
            options.setdefault("eval_prompts", _rows(theirs.get_eval_dataset()))
        play = functools.partial(_rollout, theirs, verifiers.OpenAIChatCompletionsClient)
        super().__init__(module, prompts=_rows(theirs.get_dataset()), agent=play, **options)


def _rows(dataset: Any) -> list[dict[str, Any]]:
    return [{"prompt": row["prompt"], "example": row} for row in dataset]


async def _rollout(
    theirs: Any, wrap: Any, client: openai.AsyncOpenAI, model: str, example: dict[str, Any]
) -> dict[str, Any]:
    output = await theirs.run_rollout(example, wrap(client), model, {})
    if (error := output.get("error")) and "env.max_turns" not in str(error):
        raise RuntimeError(f"the rollout has failed: {error}")
    return {**output["metrics"], "score": output["reward"]}
