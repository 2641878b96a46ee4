"""An agent that plays the environment of an OpenEnv server."""

import inspect
import json
from collections.abc import Callable
from typing import Any

import openai

import rl_core
from rl_agents._host import MODEL
from rl_core import UsageError, checked, import_extra

_Function = Callable[..., Any] | str


class OpenEnvAgent:
    """Plays an OpenEnv environment as a chat, in a session of its own, and sums the rewards.

    A row's `prompt` comes before the first observation. Its `seed`, and the table in its column
    `reset`, go to the environment's `reset`, so that the episodes of a group face one task.

    Args:
        url: The server's. It must allow `env.concurrency` sessions at once.
        action: The field of the action that takes the model's text; or a function from that text
            to the action's fields, as in "game.py:parse". By default, the text must be JSON.
        observation: The field of an observation to show the model; or a function from its fields
            to text. By default, all are shown as JSON.
    """

    @checked
    def __init__(
        self, *, url: str, action: _Function | None = None, observation: _Function | None = None
    ) -> None:
        self._connect = import_extra("openenv.core", "openenv").GenericEnvClient
        self._url, self._action, self._observation = url, _loaded(action), _loaded(observation)

    async def __call__(
        self,
        client: openai.AsyncOpenAI,
        prompt: str | list[Any],
        seed: int | str | None = None,
        reset: dict[str, Any] | None = None,
    ) -> dict[str, float]:
        is_text, total = isinstance(prompt, str), 0.0
        messages: Any = [{"role": "user", "content": prompt}] if is_text else prompt
        options = {**(reset or {}), **({} if seed is None else {"seed": int(seed)})}
        async with self._connect(base_url=self._url) as session:
            result = await session.reset(**options)
            messages[-1]["content"] += f"\n\n{self._show(result.observation)}"
            while not result.done:
                try:
                    reply = await client.chat.completions.create(model=MODEL, messages=messages)
                except openai.BadRequestError as error:
                    if error.code in ("episode_limit", "context_length_exceeded"):
                        break
                    raise
                text = reply.choices[0].message.content or ""
                try:
                    action = self._read(text)
                except ValueError as error:
                    answer = f"That is not an action: {error}"
                else:
                    result = await session.step(action)
                    total, answer = total + (result.reward or 0), self._show(result.observation)
                messages += [{"role": "assistant", "content": text}]
                messages += [{"role": "user", "content": answer}]
        return {"score": total}

    def _show(self, observation: dict[str, Any]) -> str:
        if self._observation is None:
            return json.dumps(observation, ensure_ascii=False)
        if callable(self._observation):
            return str(self._observation(observation))
        return str(observation[self._observation])

    def _read(self, text: str) -> Any:
        if self._action is not None:
            return self._action(text) if callable(self._action) else {self._action: text}
        if not isinstance(action := json.loads(text), dict):
            raise ValueError("it must be a JSON object")
        return action


def _loaded(source: _Function | None) -> _Function | None:
    """The function that `source` is or names; or else the name of a field, or None."""
    names_function = isinstance(source, str) and ":" in source
    function = rl_core.load("function", str(source)) if names_function else source
    if inspect.iscoroutinefunction(function):
        raise UsageError(f"{function.__name__} must be a plain function, not async")
    return function
