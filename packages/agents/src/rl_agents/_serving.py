"""Serving a model: to chat with, and for a trainer to sample from."""

import asyncio
import copy
import logging
import re
import secrets
import threading
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any, Self

import torch
from annotated_types import Interval
from starlette import requests as http
from starlette.responses import PlainTextResponse, Response
from torch import nn

from rl_agents._endpoint import bodies
from rl_agents._endpoint.bodies import ApiError
from rl_agents._endpoint.completions import ChatCompletion, complete, model_list
from rl_agents._endpoint.server import Server, new_key, read_body
from rl_core import UsageError, checked, import_extra
from rl_envs_llm import CausalLM, Chat, Request, RequestQueue, Sampler

log = logging.getLogger("rl_agents")
_MOST_ADAPTERS = 16
_LONGEST = 2**17  # for a model that names no length of context


class _ModelLine:
    """A model, with a thread that samples its calls by each one's own settings."""

    def __init__(self, model: CausalLM, batch_size: int) -> None:
        self._sampler, self._queue = Sampler(model, batch_size=batch_size), RequestQueue()
        self._thread = threading.Thread(target=self._sample, daemon=True)
        self._thread.start()

    def submit(
        self, body: bodies.Sampling, context: list[int], most: int | None, **options: Any
    ) -> list[Request]:
        model, settings = self._sampler.model, body.settings
        length = model.context_length or _LONGEST
        if len(context) >= length:
            fault = (
                f"the maximum context length is {length:,} tokens, and this has {len(context):,}"
            )
            raise ApiError(400, fault, code="context_length_exceeded")
        if max(context) >= model.vocab_size:
            raise ApiError(400, f"the model has no token {max(context)}", param="prompt")
        if greedy := settings.get("temperature", 1) < 1e-5:
            settings = {"temperature": 1.0, "top_k": None, "top_p": 1.0}
        seed = secrets.randbits(63) if body.seed is None else body.seed % 2**63
        limit, generator = min(most or length, length - len(context)), torch.Generator()
        requests = [
            Request(context, limit, None if greedy else noise, settings=settings, **options)
            for noise in torch.rand(body.n, limit, generator=generator.manual_seed(seed))
        ]
        for request in requests:
            self._queue.put(request)
        return requests

    def record(self, request: Request, tokens: int) -> None:
        """Nothing is kept."""

    def retire(self) -> None:
        """Take no more calls, and finish those that have come."""
        self._queue.close()

    def close(self) -> None:
        self._queue.close(InterruptedError())
        self._thread.join()

    def _sample(self) -> None:
        while not self._queue.error:
            try:
                return self._sampler.serve(self._queue)
            except Exception:  # such as a lack of memory, which fails only that batch
                self._sampler.release()
                if not self._queue.error:
                    log.exception("sampling has failed")
        return None


class ModelServer:
    """Offers a model at an OpenAI-compatible endpoint, until it is closed or its block ends.

    Args:
        model: Chat completions need its tokenizer to have a chat template.
        name: What `/v1/models` calls it. Unless there are `adapters`, it answers to any name.
        api_key: What a client must give; by default, a new random key.
        host: The address to listen on. Traffic is not encrypted.
        port: By default, any that is free.
        adapters: Let clients load LoRA adapters from this machine's folders, as a trainer does.
        batch_size: The most completions to generate at once.

    Attributes:
        url: A client's `base_url`.
        api_key: Its key.
    """

    @checked
    def __init__(
        self,
        model: CausalLM,
        *,
        name: str = "model",
        api_key: str | None = None,
        host: str = "127.0.0.1",
        port: Annotated[int, Interval(ge=0, le=65_535)] = 0,
        adapters: bool = False,
        batch_size: Annotated[int, Interval(ge=1, le=65_536)] = 64,
    ) -> None:
        self._model, self._name, self._batch_size = model, name, batch_size
        self.api_key = api_key or new_key()
        self._chat = Chat(model) if model.tokenizer.chat_template else None
        routes = {
            "GET /v1/models": self._models,
            "POST /v1/chat/completions": self._chat_completion,
            "POST /v1/completions": self._completion,
        }
        # Adapters go on copies of this model, which never runs, so no thread alters it meanwhile.
        self._bare: nn.Module | None = None
        if adapters:
            if hasattr(model.model, "peft_config"):
                raise UsageError("adapters are loaded onto a base model, and this is an adapter")
            self._bare = _sharing_weights(model.model)
            routes["POST /v1/load_lora_adapter"] = self._load
            routes["POST /v1/unload_lora_adapter"] = self._unload
        self._adapters: dict[str, _ModelLine] = {}
        self._loading = asyncio.Lock()
        self._base = _ModelLine(model, batch_size)
        try:
            self._server = Server(routes, self._holder_of, host, port)
        except UsageError:
            self._base.close()
            raise
        self.url = self._server.url

    def close(self) -> None:
        """Stop listening, and fail the requests that are under way."""
        for line in (self._base, *self._adapters.values()):
            line.close()
        self._server.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _holder_of(self, key: str) -> object:
        return secrets.compare_digest(key.encode(), self.api_key.encode()) or None

    def _line(self, name: str | None) -> _ModelLine:
        if self._bare is None or name in (None, self._name):
            return self._base
        if name not in self._adapters:
            raise ApiError(
                404, f"there is no model {name!r}", param="model", code="model_not_found"
            )
        return self._adapters[name]

    async def _models(self, client: http.Request) -> Response:
        return model_list([self._name, *self._adapters])

    async def _chat_completion(self, client: http.Request) -> Response:
        body = await read_body(client, bodies.ChatBody)
        chat = self._chat or Chat(self._model)  # which says what is lacking
        completion = ChatCompletion(body, self._line(body.model), chat, self._model.tokenizer)
        return await completion.respond(client)

    async def _completion(self, client: http.Request) -> Response:
        body, tokenizer = await read_body(client, bodies.CompletionBody), self._model.tokenizer
        prompt = body.prompt
        context = tokenizer.encode(prompt, verbose=False) if isinstance(prompt, str) else prompt
        if not context:
            raise ApiError(400, "the prompt has no tokens", param="prompt")
        return await complete(client, body, context, self._line(body.model), tokenizer)

    async def _load(self, client: http.Request) -> Response:
        body = await read_body(client, bodies.LoadBody)
        async with self._loading:
            if (name := body.lora_name) in (self._name, *self._adapters):
                raise ApiError(400, f"the adapter {name!r} has already been loaded")
            model = await asyncio.to_thread(self._adapted, Path(body.lora_path))
            self._adapters[name] = _ModelLine(model, self._batch_size)
            if len(self._adapters) > _MOST_ADAPTERS:  # a trainer that is killed leaves one behind
                self._adapters.pop(next(iter(self._adapters))).retire()
        return PlainTextResponse(f"The adapter {name!r} is loaded.")

    async def _unload(self, client: http.Request) -> Response:
        name = (await read_body(client, bodies.UnloadBody)).lora_name
        if name not in self._adapters:
            raise ApiError(404, f"there is no adapter {name!r}")
        self._adapters.pop(name).retire()
        return PlainTextResponse(f"The adapter {name!r} is unloaded.")

    def _adapted(self, folder: Path) -> CausalLM:
        """The base model with a folder's adapter, which is never a pickle and never from a hub."""
        for file in ("adapter_config.json", "adapter_model.safetensors"):
            if not (folder / file).is_file():
                raise ApiError(404, f"the server finds no {folder / file}", param="lora_path")
        peft = import_extra("peft", "peft")
        try:
            if (kind := peft.PeftConfig.from_pretrained(folder)).peft_type != "LORA":
                raise ValueError("it is not a LoRA adapter")
            kind.init_lora_weights = False  # some ways to start would change the shared weights
            # An adapter may also hold weights of the base model, such as biases that it trained.
            keys = peft.load_peft_weights(str(folder), device="cpu")
            replaced = {re.sub(r"^base_model\.model\.|\.base_layer", "", key) for key in keys}
            base = _sharing_weights(self._bare, replaced)
            model = peft.PeftModel.from_pretrained(base, folder, config=kind)
        except Exception as error:  # PEFT and safetensors fail in their own ways
            raise ApiError(400, f"cannot load {folder}: {error}", param="lora_path") from error
        dtype: Any = str(self._model.model.dtype).removeprefix("torch.")
        return CausalLM(model, tokenizer=self._model.tokenizer, dtype=dtype)


def _sharing_weights(model: Any, apart_from: Collection[str] = ()) -> nn.Module:
    """A copy of a model that shares its weights, apart from those with some names."""
    weights = dict(model.named_parameters(remove_duplicate=False))
    shared = {*weights.values()} - {weights[name] for name in weights.keys() & apart_from}
    return copy.deepcopy(model, {id(weight): weight for weight in shared})
