"""Running a user's agent, with an endpoint that credits each call to its episode."""

import contextlib
import functools
import inspect
import logging
import secrets
import ssl
from collections.abc import Callable, Collection, Mapping
from typing import Any

import openai
from starlette import requests as http
from starlette.responses import Response

from rl_agents._endpoint.bodies import ApiError, ChatBody, Sampling
from rl_agents._endpoint.completions import ChatCompletion, model_list
from rl_agents._endpoint.server import Server, read_body
from rl_core import UsageError, did_you_mean
from rl_envs_llm import Caller, CausalLM, Chat, Request

log = logging.getLogger("rl_agents")
MODEL = "policy"
_OFFERED = ("client", "base_url", "api_key", "model")
_MOST_WARNINGS = 5


class _EpisodeLine:
    """An episode's calls are sampled as the update will score them, or not at all."""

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
    """Each episode has a key of its own, which holds for as long as its agent runs.

    Args:
        agent: The user's function, which asks for what it needs by parameter name.
        model: The policy.
        chat: How calls are written and read.
        override_sampling: Ignore a call's own settings for sampling, and do not refuse them.
    """

    def __init__(
        self, agent: Callable[..., Any], model: CausalLM, chat: Chat, *, override_sampling: bool
    ) -> None:
        if not callable(agent) or inspect.isclass(agent):
            raise UsageError(f"the agent must be a function, not {agent!r}")
        self._agent, self._model, self._chat, self._override = agent, model, chat, override_sampling
        self._name = f"the agent {getattr(agent, '__name__', type(agent).__name__)}"
        forms = (agent, inspect.unwrap(agent), type(agent).__call__)
        self._is_async = any(map(inspect.iscoroutinefunction, forms))
        parameters = inspect.signature(agent).parameters.values()
        self._takes_all = any(x.kind is x.VAR_KEYWORD for x in parameters)
        named = (x for x in parameters if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL))
        self._required = {x.name: x.default is x.empty for x in named}
        if not ("client" in self._required or {"base_url", "api_key"} <= self._required.keys()):
            raise UsageError(
                f"{self._name} needs a parameter `client`, or `base_url` and `api_key`, "
                "through which to call the model"
            )
        self._lines: dict[str, _EpisodeLine] = {}
        self._server: Server | None = None
        self._refusals = set[str]()

    def check(self, columns: Collection[str], where: str) -> None:
        """Refuse an agent that needs more than these columns."""
        names = [*_OFFERED, *columns]
        for name in (x for x, is_required in self._required.items() if is_required):
            if name not in names:
                raise UsageError(
                    f"{self._name} asks for {name!r}, which {where} does not have. "
                    f"{did_you_mean(name, names)}"
                )

    async def run(self, caller: Caller, row: Mapping[str, Any]) -> Any:
        """Play one episode, and return what the agent does."""
        if self._server is None:
            routes = {"POST /v1/chat/completions": self._complete, "GET /v1/models": self._models}
            self._server = Server(routes, self._lines.get)
        key = f"sk-{secrets.token_hex(24)}"
        self._lines[key] = _EpisodeLine(caller, self._model, self._override)
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(self._lines.pop, key)
            given: dict[str, Any] = {"base_url": self._server.url, "api_key": key}
            if "client" in self._required:
                given["client"] = self._client(stack, **given)
            arguments = {k: x for k, x in row.items() if self._takes_all or k in self._required}
            arguments |= {k: x for k, x in {**given, "model": MODEL}.items() if k in self._required}
            return await caller.run(self._name, functools.partial(self._agent, **arguments))

    def close(self) -> None:
        if self._server:
            self._server.close()
        self._server = None

    def _client(self, stack: contextlib.AsyncExitStack, **address: Any) -> object:
        """It goes through no proxy, and waits for as long as sampling takes."""
        if self._is_async:
            connections = openai.DefaultAsyncHttpxClient(**_plain_http())
            stack.push_async_callback(connections.aclose)
            return openai.AsyncOpenAI(**address, timeout=None, http_client=connections)
        pool = stack.enter_context(openai.DefaultHttpxClient(**_plain_http()))
        return openai.OpenAI(**address, timeout=None, http_client=pool)

    async def _models(self, client: http.Request) -> Response:
        return model_list([MODEL])

    async def _complete(self, client: http.Request) -> Response:
        line = client.state.holder
        try:
            body = await read_body(client, ChatBody)
            completion = ChatCompletion(body, line, self._chat, self._model.tokenizer)
        except (ApiError, UsageError) as error:  # of which the agent may say nothing
            is_new = str(error) not in self._refusals and len(self._refusals) < _MOST_WARNINGS
            if is_new and not line.caller.is_cut:
                self._refusals.add(str(error))
                log.warning("a call of %s was refused: %s", self._name, error)
            raise
        return await completion.respond(client)


@functools.cache
def _plain_http() -> dict[str, Any]:
    """Options for a client of loopback, which would otherwise load every certificate."""
    return {"trust_env": False, "verify": ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)}
