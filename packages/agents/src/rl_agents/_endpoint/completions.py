"""Answering OpenAI's chat completions, whole or as a stream, and vLLM's completions of tokens."""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import json
import time
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import TYPE_CHECKING, Any, Protocol

from starlette import requests as http
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from rl_agents._endpoint.bodies import ApiError, ChatBody, CompletionBody, Sampling
from rl_agents._endpoint.server import while_connected
from rl_envs_llm import Chat, Request

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Json = dict[str, Any]
_BROKEN = "\N{REPLACEMENT CHARACTER}"
_LEAST = -9999.0  # for a log-probability, since JSON has no infinity


class Line(Protocol):
    """Where a client's calls go: to its episode, or to a model that is being served."""

    def submit(
        self, body: Sampling, context: list[int], most: int | None, **options: Any
    ) -> list[Request]:
        """Start the body's `n` calls, of `most` tokens. `options` are those of `Request`."""

    def record(self, request: Request, tokens: int) -> None:
        """Note that the client is about to be sent a call's first `tokens`."""


class _Calls:
    """The calls of one HTTP request, while they are sampled."""

    def __init__(
        self, line: Line, body: Sampling, context: list[int], most: int | None, **options: Any
    ) -> None:
        self._loop, self._changed = asyncio.get_running_loop(), asyncio.Event()
        on_token = self._wake if getattr(body, "stream", False) else None
        self.requests = line.submit(
            body, context, most, stop=body.stops, on_token=on_token, **options
        )
        for request in self.requests:
            request.future.add_done_callback(self._wake)

    async def change(self) -> bool:
        """Wait for more tokens, and say whether all the calls are done."""
        await self._changed.wait()
        self._changed.clear()
        done = [request.future for request in self.requests if request.future.done()]
        if any(future.cancelled() for future in done):
            raise ApiError(503, "the sampling of this request was stopped")
        return len(done) == len(self.requests)

    async def finish(self, client: http.Request) -> None:
        async def wait() -> None:
            while not await self.change():
                pass

        try:
            await while_connected(client, wait())
        finally:
            self.cancel()

    def cancel(self) -> None:
        for request in self.requests:
            request.future.cancel()

    @property
    def usage(self) -> Json:
        shown = len(self.requests[0].context)
        said = sum(len(request.call.tokens) for request in self.requests)
        return {"prompt_tokens": shown, "completion_tokens": said, "total_tokens": shown + said}

    def _wake(self, *_: object) -> None:
        with contextlib.suppress(RuntimeError):  # the server has closed
            self._loop.call_soon_threadsafe(self._changed.set)


class _Stream(StreamingResponse):
    """A streamed response that cancels its calls as it ends, even if the client has left."""

    def __init__(self, events: AsyncIterator[str], calls: _Calls) -> None:
        super().__init__(events, media_type="text/event-stream")
        self._calls = calls

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            self._calls.cancel()


class ChatCompletion:
    """One request for `/v1/chat/completions`. Making it starts its calls."""

    def __init__(
        self, body: ChatBody, line: Line, chat: Chat, tokenizer: PreTrainedTokenizerBase
    ) -> None:
        self._body, self._line, self._chat, self._tokenizer = body, line, chat, tokenizer
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        messages = [*map(_for_template, body.messages)]
        context = chat.context(messages, body.offered, body.chat_template_kwargs)
        most = body.max_completion_tokens or body.max_tokens
        self._calls = _Calls(line, body, context, most, top_log_probs=body.top_logprobs)

    async def respond(self, client: http.Request) -> Response:
        if self._body.stream:
            return _Stream(self._events(), self._calls)
        await self._calls.finish(client)
        choices = []
        for index, request in enumerate(self._calls.requests):
            message, count = self._message(request), len(request.call.tokens)
            self._line.record(request, count)
            ending = {"finish_reason": _finish_reason(request, message)}
            scores = {"logprobs": self._log_probs(request, range(count))}
            choices.append({"index": index, "message": message, **ending, **scores})
        heading = _heading("chatcmpl", "chat.completion", self._body)
        return JSONResponse({**heading, "choices": choices, "usage": self._calls.usage})

    async def _events(self) -> AsyncIterator[str]:
        heading = _heading("chatcmpl", "chat.completion.chunk", self._body)
        sent = dict.fromkeys(range(self._body.n), ("", 0))  # the text and tokens of open choices
        try:
            while sent:
                await self._calls.change()
                for choice in filter(None, [self._next_chunk(index, sent) for index in [*sent]]):
                    yield _event({**heading, "choices": [choice]})
        except ApiError as error:
            yield _event(error.body)
            return
        if self._body.stream_options.include_usage:
            yield _event({**heading, "choices": [], "usage": self._calls.usage})
        yield "data: [DONE]\n\n"

    def _next_chunk(self, index: int, sent: dict[int, tuple[str, int]]) -> Json | None:
        """What a choice has gained since `sent`. A turn that must be parsed comes whole."""
        request, (before, start) = self._calls.requests[index], sent[index]
        is_done = request.future.done() and not request.future.cancelled()
        count, ending = len(request.call.tokens), None
        if is_done:
            delta = self._message(request)
            ending = _finish_reason(request, delta)
            delta["content"] = delta["content"] and delta["content"][len(before) :]
            for number, call in enumerate(delta.get("tool_calls", ())):
                call["index"] = number
            del sent[index]
        elif self._body.offered or self._chat.parses:
            return None
        else:
            text = self._certain_text(request.call.tokens[:count])
            if text == before or not text.startswith(before):
                return None
            delta = {"role": "assistant", "content": text[len(before) :]}
            sent[index] = (text, count)
        if start:
            del delta["role"]
        self._line.record(request, count)
        scores = self._log_probs(request, range(start, count))
        return {"index": index, "delta": delta, "finish_reason": ending, "logprobs": scores}

    def _certain_text(self, tokens: list[int]) -> str:
        """The text so far, without an end that later tokens may change or make a stop string."""
        stops = self._body.stops
        text = _before(stops, self._tokenizer.decode(tokens, skip_special_tokens=True))
        text = text.rstrip(_BROKEN)
        begun = (n for x in stops for n in range(1, len(x)) if text.endswith(x[:n]))
        return text[: len(text) - max(begun, default=0)].rstrip()

    def _message(self, request: Request) -> Json:
        call = request.call
        message = self._chat.read(call, self._body.offered)
        message["content"] = _before(self._body.stops, message["content"])
        calls = message.pop("tool_calls", [])[: None if self._body.parallel_tool_calls else 1]
        if calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = [
                _tool_call(each["function"], repr((number, call.context, call.tokens)))
                for number, each in enumerate(calls)
            ]
        return message

    def _log_probs(self, request: Request, steps: range) -> Json | None:
        def entry(token: int, log_prob: float) -> Json:
            text = self._tokenizer.decode([token])
            data = None if _BROKEN in text else [*text.encode()]
            return {"token": text, "logprob": max(log_prob, _LEAST), "bytes": data}

        if not (self._body.logprobs and (log_probs := request.call.log_probs)):
            return None
        content = []
        for step in steps:
            best = request.alternatives[step] if request.alternatives else {}
            others = {"top_logprobs": [entry(*pair) for pair in best.items()]}
            content.append(entry(request.call.tokens[step], log_probs[step]) | others)
        return {"content": content}


async def complete(
    client: http.Request,
    body: CompletionBody,
    context: list[int],
    line: Line,
    tokenizer: PreTrainedTokenizerBase,
) -> Response:
    """Answer a request for `/v1/completions`."""

    def name(token: int) -> str:
        return f"token_id:{token}" if body.return_tokens_as_token_ids else tokenizer.decode([token])

    options = {"stop_tokens": body.stop_token_ids, "top_log_probs": body.logprobs or 0}
    calls, choices = _Calls(line, body, context, body.max_tokens, **options), []
    await calls.finish(client)
    for index, request in enumerate(calls.requests):
        call, scores = request.call, None
        if body.logprobs is not None and call.log_probs:
            best = request.alternatives or [{}] * len(call.tokens)
            scores = {
                "tokens": [*map(name, call.tokens)],
                "token_logprobs": call.log_probs,
                "top_logprobs": [
                    {name(x): max(y, _LEAST) for x, y in ({token: own} | others).items()}
                    for token, own, others in zip(call.tokens, call.log_probs, best, strict=True)
                ],
            }
        text = call.text if body.skip_special_tokens else tokenizer.decode(call.tokens)
        ids = {"token_ids": call.tokens, "prompt_token_ids": context}
        choice = {"index": index, "text": _before(body.stops, text), "logprobs": scores}
        choice["finish_reason"] = _finish_reason(request, {})
        choices.append(choice | (ids if body.return_token_ids else {}))
    heading = _heading("cmpl", "text_completion", body)
    return JSONResponse({**heading, "choices": choices, "usage": calls.usage})


def model_list(names: Sequence[str]) -> Response:
    models = [{"id": x, "object": "model", "created": 0, "owned_by": "rl-core"} for x in names]
    return JSONResponse({"object": "list", "data": models})


def _event(data: Json) -> str:
    return f"data: {json.dumps(data)}\n\n"


def _heading(prefix: str, kind: str, body: Sampling) -> Json:
    name, now = f"{prefix}-{uuid.uuid4().hex}", int(time.time())
    return {"id": name, "object": kind, "created": now, "model": body.model or ""}


def _for_template(message: Json) -> Json:
    role = "system" if message.get("role") == "developer" else message.get("role")
    given = {key: value for key, value in message.items() if value is not None}
    return {"content": "", **given, "role": role}


def _tool_call(function: Json, source: str) -> Json:
    """A tool call as OpenAI writes it. Its id hashes `source` to the length that Mistral needs."""
    name = function["name"].encode(errors="replace").decode()
    return {
        "id": hashlib.sha256(source.encode()).hexdigest()[:9],
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(function["arguments"])},
    }


def _finish_reason(request: Request, message: Json) -> str:
    ending = "length" if request.call.truncated else "stop"
    return "tool_calls" if "tool_calls" in message else ending


def _before(stops: Sequence[str], text: str) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=None)]
