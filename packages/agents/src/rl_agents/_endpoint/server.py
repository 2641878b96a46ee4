"""A web server in a thread of its own, which answers only to known keys."""

import asyncio
import secrets
import socket
import threading
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, TypeVar

import pydantic
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from rl_agents._endpoint.bodies import ApiError
from rl_core import UsageError

MAX_BYTES = 8 * 2**20
_Body = TypeVar("_Body", bound=pydantic.BaseModel)
Handler = Callable[[Request], Awaitable[Response]]


class Server:
    """An HTTP server that listens from when it is made until it is closed.

    Args:
        routes: The handlers, under names such as "POST /v1/completions".
        holder_of: Gives who has a key, or None. Handlers find that as `request.state.holder`.
        host: The address to listen on.
        port: By default, any that is free.
    """

    def __init__(
        self,
        routes: Mapping[str, Handler],
        holder_of: Callable[[str], object],
        host: str = "127.0.0.1",
        port: int = 0,
    ) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family, backlog=4096)
        except (OSError, OverflowError) as error:
            raise UsageError(f"cannot listen on {host}, port {port}: {error}") from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        address = f"[{host}]" if ":" in host else host
        self.url = f"http://{address}:{listener.getsockname()[1]}/v1"
        table = [
            Route(name.split()[1], _guarded(handler, holder_of), methods=name.split()[:1])
            for name, handler in routes.items()
        ]
        errors = (ApiError, UsageError, HTTPException, ClientDisconnect, Exception)
        config = uvicorn.Config(
            Starlette(routes=table, exception_handlers=dict.fromkeys(errors, _error_response)),
            backlog=4096,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=600,  # so that it is the client which closes an idle connection
            timeout_graceful_shutdown=1,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(5)


def new_key() -> str:
    return f"sk-{secrets.token_hex(24)}"


async def read_body(request: Request, kind: type[_Body]) -> _Body:
    """A request's JSON, checked for its size and against a model of its fields."""
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BYTES:
            fault = f"the request is past the limit of {MAX_BYTES // 2**20} MiB"
            raise ApiError(413, fault, code="request_too_large")
    try:
        return kind.model_validate_json(data)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        param = str(first["loc"][0]) if first["loc"] else None
        raise ApiError(400, f"{param or 'the body'}: {first['msg']}", param=param) from None


async def while_connected(request: Request, work: Awaitable[Any]) -> None:
    """Wait for some work, and cancel it if the client goes away first."""
    task, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([task, leaving], return_when=asyncio.FIRST_COMPLETED)
        if leaving.done():
            raise ClientDisconnect
        task.result()
    finally:
        task.cancel()
        leaving.cancel()


def _guarded(handler: Handler, holder_of: Callable[[str], object]) -> Handler:
    async def handle(request: Request) -> Response:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        request.state.holder = holder_of(key) if scheme.lower() == "bearer" else None
        if request.state.holder is None:
            raise ApiError(401, "this API key is not valid, or no longer", code="invalid_api_key")
        return await handler(request)

    return handle


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        fault = f"there is no {request.method} {request.url.path}; use chat completions"
        error = ApiError(error.status_code, fault)
    elif not isinstance(error, ApiError):
        is_theirs = isinstance(error, UsageError | ClientDisconnect)
        error = ApiError(400, str(error)) if is_theirs else ApiError(500, repr(error))
    return JSONResponse(error.body, error.status)
