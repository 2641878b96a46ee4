"""Sampling on a server that speaks vLLM's HTTP protocol."""

import contextlib
import hashlib
import logging
import os
import shutil
import tempfile
import threading
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import httpx2
import torch
from annotated_types import Interval

from rl_agents._command import KEY_VARIABLE
from rl_core import UsageError, WriteError, checked
from rl_envs_llm import Call, CausalLM, Request, RequestQueue, Sampler

log = logging.getLogger("rl_agents")
Json = dict[str, Any]
_T = TypeVar("_T")
_MOST_GAP = 0.2  # in a token's log-probability, on average, between the server's model and ours
# vLLM takes what a request leaves out from the model's generation_config.json.
_PLAIN = {
    **{"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0},
    **{"frequency_penalty": 0.0, "presence_penalty": 0.0, "watermarking": False},
    **{"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True},
    "skip_special_tokens": False,
}


class VLLMSampler(Sampler):
    """Samples on vLLM or `rl-core serve`, which loads the adapter anew whenever that has changed.

    Args:
        module: The policy, which must train a LoRA adapter. The server has its base model.
        url: The server's, as in "http://127.0.0.1:8000/v1".
        api_key: The server's; by default, the variable RL_CORE_API_KEY.
        adapter_dir: Where to write adapters, which the server must see under the same path. By
            default it is the temporary folder, which serves on one machine.
        timeout: The seconds that one request may take.
        retry_seconds: For how long to try a failed request again, as while the server restarts.
        batch_size: The most requests at once.
    """

    @checked
    def __init__(
        self,
        module: CausalLM,
        *,
        url: str,
        api_key: str | None = None,
        adapter_dir: str | os.PathLike[str] | None = None,
        timeout: Annotated[float, Interval(gt=0, le=86_400)] = 600.0,
        retry_seconds: Annotated[float, Interval(ge=0, le=86_400)] = 600.0,
        batch_size: Annotated[int, Interval(ge=1, le=1000)] = 256,
    ) -> None:
        super().__init__(module, batch_size=batch_size)
        kind = getattr(getattr(module.model, "active_peft_config", None), "peft_type", None)
        if kind != "LORA" or module.backbone.shards:
            raise UsageError(
                "the sampler 'vllm' sends the server a LoRA adapter; set module.lora_rank, "
                "and not module.shard"
            )
        # Errors show the url, and the HTTP client's would show a key that it cannot send.
        if "@" in url:
            raise UsageError("the sampler's url must not hold a password; give that as api_key")
        key = (api_key or os.getenv(KEY_VARIABLE) or "").strip() or "none"
        if not (key.isascii() and key.isprintable()):
            raise UsageError("the sampler's key must be one line of ASCII")
        if not url.startswith(("http://", "https://")):
            raise UsageError(f"the sampler's url must start with http:// or https://, not {url!r}")
        self._url, self._retry_seconds = f"{url.rstrip('/').removesuffix('/v1')}/v1", retry_seconds
        # OpenAI's client would add what its variables hold of the user's account to each request.
        self._client = httpx2.Client(
            base_url=self._url,
            headers={"Authorization": f"Bearer {key}"},
            timeout=timeout,
            limits=httpx2.Limits(max_connections=None),
            trust_env=False,
        )
        self._folder = Path(adapter_dir or tempfile.gettempdir()).expanduser().absolute()
        self._adapter, self._version = "", b""  # its name on the server, and its weights' hash
        self._loading, self._loads, self._warned_at = threading.Lock(), 0, -float("inf")

    def answer(self, queue: RequestQueue) -> None:
        """Send each request as it comes."""
        self._publish(queue)
        threads: list[threading.Thread] = []

        def wait_until_fewer(most: int) -> None:
            while len(threads) >= most:
                threads[0].join(0.02)
                threads[:] = [thread for thread in threads if thread.is_alive()]
                queue.waiting()  # which raises a thread's error

        while requests := queue.take(gather=False):
            for request in requests:
                wait_until_fewer(self.batch_size or 1000)
                thread = threading.Thread(target=self._sample, args=(request, queue), daemon=True)
                thread.start()
                threads.append(thread)
        wait_until_fewer(1)

    def close(self) -> None:
        """Remove the adapter, from the server and from its folder."""
        super().close()
        self._withdraw()
        self._client.close()

    def _sample(self, request: Request, queue: RequestQueue) -> None:
        policy = self.model.settings._replace(**request.settings)
        body: Json = {
            "max_tokens": request.max_new_tokens,
            "stop": [*request.stop],
            "stop_token_ids": [*self.model.eos_token_ids, *request.stop_tokens],
            "logprobs": request.top_log_probs,
            "temperature": 0.0,
        }
        if request.noise is not None:  # with a seed, a request that is sent again is the same draw
            digest = hashlib.sha256(request.noise[: request.max_new_tokens].numpy().tobytes())
            body["seed"] = int.from_bytes(digest.digest()[:7])
            body |= policy._asdict() | {"top_k": policy.top_k or 0}
        try:
            call, request.alternatives = self._complete(request.context, body, queue)
            self.finish(request, call)
        except Exception as error:
            queue.close(error)
            request.future.cancel()

    def _complete(
        self, context: list[int], options: Json, queue: RequestQueue
    ) -> tuple[Call, list[dict[int, float]]]:
        body = {**_PLAIN, **options, "model": self._adapter, "prompt": context}

        def send() -> tuple[Call, list[dict[int, float]]]:
            loads, response = self._loads, self._client.post("/completions", json=body)
            if response.status_code == 404:  # the server has restarted, and lacks the adapter
                with self._loading:
                    if loads == self._loads:  # else another thread has loaded it meanwhile
                        self._load()
                response = self._client.post("/completions", json=body)
            self._check_status(response)
            return _read(response.json()["choices"][0], body)

        try:
            return self._retrying(send, queue)
        except UsageError:
            raise
        except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
            raise UsageError(
                f"the sampler at {self._url} did not answer with token ids and their "
                f"log-probabilities, as vLLM does: {error!r}"
            ) from error

    def _check_status(self, response: httpx2.Response) -> None:
        """Raise a `ConnectionError` for a failure that may pass, and a `UsageError` for others."""
        if response.is_success:
            return
        fault = f"status {response.status_code}, {response.text[:500]!r}"
        if response.is_server_error or response.status_code == 429:
            raise ConnectionError(fault)
        raise UsageError(f"the sampler at {self._url} refuses: {fault}")

    def _retrying(self, send: Callable[[], _T], queue: RequestQueue) -> _T:
        deadline, pause = None, 0.05
        while True:
            try:
                return send()
            except (httpx2.RequestError, ConnectionError) as error:
                now = time.monotonic()
                deadline = deadline or now + self._retry_seconds
                fault = f"the sampler at {self._url} does not answer: {error}"
                if now >= deadline:
                    raise UsageError(f"for {self._retry_seconds:g} s, {fault}") from error
                if now > self._warned_at + 60:
                    self._warned_at = now
                    log.warning("%s. Trying again for %.0f s.", fault, deadline - now)
            time.sleep(pause := min(2 * pause, 2))
            queue.waiting()  # which raises, if the run is stopping

    def _publish(self, queue: RequestQueue) -> None:
        """Have the server load the adapter, if that has changed.

        Each version has a name of its own, so that the server's cache cannot confuse two.
        """
        digest = hashlib.sha256()  # torch's own count of writes misses those of a fused optimiser
        for weight in (x for x in self.model.model.parameters() if x.requires_grad):
            digest.update(weight.detach().float().cpu().contiguous().numpy().data)
        if (version := digest.digest()) == self._version:
            return
        is_first = not self._adapter
        self._withdraw()
        self._adapter = f"rl-core-{uuid.uuid4().hex}"
        try:
            path = str(self._folder / self._adapter)
            self.model.model.save_pretrained(path, save_embedding_layers=False)
        except OSError as error:
            raise WriteError(f"cannot write an adapter in {self._folder}: {error}") from error
        self._retrying(self._load, queue)
        if is_first:
            self._check_server(queue)
        self._version = version

    def _load(self) -> None:
        body = {"lora_name": self._adapter, "lora_path": str(self._folder / self._adapter)}
        response = self._client.post("/load_lora_adapter", json=body)
        if response.status_code == 404:
            raise UsageError(
                f"the sampler at {self._url} cannot load the adapter: {response.text[:500]!r}. It "
                "must see adapter_dir, and be started with --adapters, or for vLLM with "
                "--enable-lora and VLLM_ALLOW_RUNTIME_LORA_UPDATING=1"
            )
        if "already been loaded" not in response.text:  # by a request whose answer was lost
            self._check_status(response)
        self._loads += 1

    def _withdraw(self) -> None:
        if self._adapter and not self._client.is_closed:
            body = {"lora_name": self._adapter}
            with contextlib.suppress(httpx2.RequestError):
                self._client.post("/unload_lora_adapter", json=body, timeout=5)
            shutil.rmtree(self._folder / self._adapter, ignore_errors=True)

    def _check_server(self, queue: RequestQueue) -> None:
        """Refuse a server that has another model, or reports other odds than it samples by."""
        context = self.model.tokenizer.encode("Once upon a time, there was a")
        call, _ = self._complete(context, {"max_tokens": 16, "seed": 0}, queue)
        chain = torch.tensor([context + call.tokens], device=self.model.backbone.device)
        logits = self.model.model(input_ids=chain).logits[0, len(context) - 1 : -1]
        ours = logits.float().log_softmax(1).cpu()[range(len(call.tokens)), call.tokens]
        if not (gap := float((ours - torch.tensor(call.log_probs)).abs().mean())) <= _MOST_GAP:
            raise UsageError(
                f"the log-probabilities of the sampler at {self._url} are {gap:.2g} from the "
                "module's; it must serve the model that module.model names"
            )
        if self.model.settings != (1, None, 1):  # after top_k = 1, the one token is certain
            options = {"max_tokens": 16, "seed": 0, "top_k": 1}
            if min(self._complete(context, options, queue)[0].log_probs or ()) < -1e-3:
                raise UsageError(
                    f"the sampler at {self._url} gives log-probabilities from before temperature, "
                    "top_k and top_p; start vLLM with --logprobs-mode processed_logprobs"
                )


def _read(choice: Json, body: Json) -> tuple[Call, list[dict[int, float]]]:
    """The call in the server's answer to `body`, and the likeliest tokens at each step."""
    if choice["finish_reason"] == "abort":  # as when the server is shutting down
        raise ConnectionError("it gave up the request")
    tokens, scores = [*map(int, choice["token_ids"])], choice["logprobs"]
    log_probs = [*map(float, scores["token_logprobs"])]
    if choice["finish_reason"] not in ("stop", "length"):
        raise ValueError(f"it ended with {choice['finish_reason']!r}")
    if not 0 < len(tokens) == len(log_probs) <= body["max_tokens"]:
        raise ValueError(f"it has {len(tokens)} tokens, and {len(log_probs)} log-probabilities")
    if choice["prompt_token_ids"] != body["prompt"]:
        raise ValueError("it was shown other tokens")
    alternatives = []
    for step in scores["top_logprobs"] if body["logprobs"] else ():
        best = sorted(step.items(), key=lambda pair: -pair[1])[: body["logprobs"]]
        alternatives.append({int(name.removeprefix("token_id:")): x for name, x in best})
    return Call(body["prompt"], tokens, log_probs), alternatives
