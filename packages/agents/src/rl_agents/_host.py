"""The endpoint of a training run, which credits each call to its episode."""

import contextlib
import functools
import logging
import ssl
from collections.abc import AsyncIterator, Collection
from typing import Any

import openai
from starlette import requests as http
from starlette.responses import Response

from rl_agents._endpoint.bodies import ApiError, ChatBody, Sampling
from rl_agents._endpoint.completions import ChatCompletion, model_list
from rl_agents._endpoint.server import Server, new_key, read_body
from rl_core import UsageError
from rl_envs_llm import Caller, CausalLM, Chat, Request

log = logging.getLogger("rl_agents")
MODEL = "policy"
_MOST_WARNINGS = 5


class _EpisodeLine:
    """Takes an episode's calls, and refuses any that the update would not score as sampled."""

    def __init__(self, caller: Caller, model: CausalLM, override_sampling: bool) -> None:
        self.caller, self._model, self._override = caller, model, override_sampling
        self.record = caller.record

    def submit(
        self, body: Sampling, context: list[int], most: int | None, **options: Any
    ) -> list[Request]:
        if not self._override:
            self._refuse_bias(body)
        try:
            return self.caller.submit(context, most, body.n, **options)
        except UsageError as error:
            code = "context_length_exceeded" if "context length" in str(error) else "episode_limit"
            raise ApiError(400, str(error), code=code) from None

    def _refuse_bias(self, body: Sampling) -> None:
        advice = "set env.override_sampling = true to ignore it"
        if body.seed is not None:
            fault = f"a seed would make the episodes of a group alike; {advice}"
            raise ApiError(400, fault, param="seed", code="unsupported_value")
        for name, value in body.settings.items():
            if value != (own := getattr(self._model, name)):
                fault = (
                    f"the call's {name} is {value}, but training scores it with module.{name}, "
                    f"which is {own}; make them equal, or {advice}"
                )
                raise ApiError(400, fault, param=name, code="unsupported_value")


class AgentHost:
    """Gives each episode a key of its own to the endpoint, for as long as its agent runs.

    Args:
        title: What to call the agent in a message.
        parameters: The names of its parameters.
        is_async: Whether it needs an async client.
        model: The policy.
        chat: How calls are written and read.
        override_sampling: Ignore a call's own settings for sampling, and do not refuse them.
    """

    offered = ("client", "base_url", "api_key", "model")

    def __init__(
        self,
        title: str,
        parameters: Collection[str],
        is_async: bool,
        model: CausalLM,
        chat: Chat,
        override_sampling: bool,
    ) -> None:
        if not ("client" in parameters or {"base_url", "api_key"} <= {*parameters}):
            raise UsageError(
                f"{title} needs a parameter `client`, or `base_url` and `api_key`, "
                "through which to call the model"
            )
        self._title, self._parameters, self._is_async = title, parameters, is_async
        self._model, self._chat, self._override = model, chat, override_sampling
        self._lines: dict[str, _EpisodeLine] = {}
        self._server: Server | None = None
        self._refusals = set[str]()

    @contextlib.asynccontextmanager
    async def connect(self, caller: Caller) -> AsyncIterator[dict[str, object]]:
        """Give the arguments through which the agent calls the model in one episode."""
        if self._server is None:
            routes = {"POST /v1/chat/completions": self._complete, "GET /v1/models": self._models}
            self._server = Server(routes, self._lines.get)
        url, key = self._server.url, new_key()
        self._lines[key] = _EpisodeLine(caller, self._model, self._override)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._lines.pop, key)
            arguments: dict[str, object] = {"base_url": url, "api_key": key, "model": MODEL}
            if "client" in self._parameters:
                arguments["client"] = self._client(stack, url, key)
            yield {name: value for name, value in arguments.items() if name in self._parameters}

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._server = None

    def _client(
        self, stack: contextlib.AsyncExitStack, url: str, key: str
    ) -> openai.OpenAI | openai.AsyncOpenAI:
        """A client that goes through no proxy, and waits for as long as sampling takes."""
        options: dict[str, Any] = {"base_url": url, "api_key": key, "timeout": None}
        # Or one in OPENAI_CUSTOM_HEADERS would be sent in place of the key.
        options["default_headers"] = {"Authorization": f"Bearer {key}"}
        if self._is_async:
            connections = openai.DefaultAsyncHttpxClient(**_plain_http())
            stack.push_async_callback(connections.aclose)
            return openai.AsyncOpenAI(**options, http_client=connections)
        pool = stack.enter_context(openai.DefaultHttpxClient(**_plain_http()))
        return openai.OpenAI(**options, http_client=pool)

    async def _models(self, client: http.Request) -> Response:
        return model_list([MODEL])

    async def _complete(self, client: http.Request) -> Response:
        line = client.state.holder
        try:
            body = await read_body(client, ChatBody)
            completion = ChatCompletion(body, line, self._chat, self._model.tokenizer)
        except (ApiError, UsageError) as error:  # the agent may hide it, so it is logged here
            is_new = str(error) not in self._refusals and len(self._refusals) < _MOST_WARNINGS
            if is_new and not line.caller.is_cut:
                self._refusals.add(str(error))
                log.warning("a call of %s was refused: %s", self._title, error)
            raise
        return await completion.respond(client)


@functools.cache
def _plain_http() -> dict[str, Any]:
    """Options for a client of loopback, which would otherwise load every certificate."""
    return {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
