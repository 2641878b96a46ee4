"""Generating a completion for each of some prompts."""

import collections
from collections.abc import Sequence
from concurrent.futures import CancelledError
from typing import Annotated, Any

import torch
from annotated_types import Interval
from torch import Tensor

from rl_core import UsageError, checked
from rl_envs_llm._chains import token_chains
from rl_envs_llm._env.text import decoder
from rl_envs_llm._model.backbone import Output
from rl_envs_llm._model.causal_lm import CausalLM
from rl_envs_llm._model.decoder import Decoder
from rl_envs_llm._model.products import for_few_rows
from rl_envs_llm._model.turn_ends import Message
from rl_envs_llm._turns.chat import ChatFormat
from rl_envs_llm._turns.episode import Call
from rl_envs_llm._turns.messages import Prompt, read_prompt
from rl_envs_llm._turns.requests import Request, RequestQueue

_MOST_STEPS = 256  # after so many, a batch whose tokens are cached is laid out again


class Stops:
    """What ends a turn: the model's `eos_token_ids`, some further tokens, and some strings."""

    def __init__(self, lm: CausalLM, strings: Sequence[str], tokens: Sequence[int] = ()) -> None:
        if not all(strings):
            raise UsageError("a stop string is empty")
        self._tokenizer, self._decode = lm.tokenizer, decoder(lm.tokenizer)
        self._ends, self.strings = {*lm.eos_token_ids, *tokens}, tuple(strings)
        # A token is a byte at least, and one more is there for tokenizers that cut a first space.
        self._window = max((len(text.encode()) + 1 for text in strings), default=1)

    def reached(self, tokens: list[int]) -> bool:
        if tokens[-1] in self._ends or not self.strings:
            return tokens[-1] in self._ends
        text = self._decode(tokens[-self._window :])
        return any(string in text for string in self.strings)

    def finish(self, call: Call) -> Call:
        """Fill in the `text` and `truncated` of a call that has all its tokens."""
        said = call.tokens[:-1] if call.tokens[-1] in self._ends else call.tokens
        call.text = self._tokenizer.decode(said, skip_special_tokens=True)
        call.truncated = not self.reached(call.tokens)
        return call


class Sampler:
    """Generates with a model, and computes each prefix that the prompts share once.

    To sample elsewhere, subclass it. Override `generate` to be given one batch after another, or
    `answer` to take each request as it comes.

    Args:
        model: The policy, whose `temperature`, `top_k` and `top_p` apply.
        batch_size: The most completions to generate at once, to bound memory.
    """

    @checked
    def __init__(
        self,
        model: CausalLM,
        *,
        batch_size: Annotated[int, Interval(ge=1, le=10**8)] | None = None,
    ) -> None:
        self.model, self.batch_size, self._chat = model, batch_size, ChatFormat(model)
        self._cache: tuple[object, Decoder] | None = None  # with the version of its weights
        self._queue, self._interrupted = RequestQueue(), False

    @torch.no_grad()
    def generate(
        self,
        prompts: Sequence[str | list[Message] | list[int]],
        *,
        max_new_tokens: int | Sequence[int] = 64,
        stop: str | Sequence[str] = (),
        greedy: bool = False,
        noise: Sequence[Tensor] | None = None,
        continued: bool = False,
    ) -> list[Call]:
        """A call for each prompt, in order.

        Args:
            prompts: Each is a list of tokens; or a string or a list of messages, which goes
                through the chat template if there is one.
            max_new_tokens: The most tokens in a completion, for all or for each.
            stop: Strings that end a completion, as EOS does, and stay in its text.
            greedy: Take the likeliest tokens.
            noise: For each prompt, the uniform numbers that pick its tokens in turn. By default
                they come from torch's global generator.
            continued: Cache the sampled tokens too, for later prompts that go on from them.
        """
        if isinstance(prompts, str):
            raise UsageError("generate takes a list of prompts, not one string")
        stops = Stops(self.model, [stop] if isinstance(stop, str) else stop)
        limits = (
            [max_new_tokens] * len(prompts)
            if isinstance(max_new_tokens, int)
            else [*max_new_tokens]
        )
        if len(limits) != len(prompts) or min(limits, default=1) < 1:
            raise UsageError("max_new_tokens must be at least 1, for all prompts or for each")
        contexts = [self._context(x, f"prompt {row}", limits[row]) for row, x in enumerate(prompts)]
        queue, requests = RequestQueue(), []
        for row, (context, limit) in enumerate(zip(contexts, limits, strict=True)):
            draws = None if greedy else torch.rand(limit) if noise is None else noise[row]
            requests.append(Request(context, limit, draws, stops.strings, continued=continued))
            queue.put(requests[-1])
        queue.close()
        self._attend(queue)
        self.answer(queue)
        return [request.call for request in requests]

    @torch.no_grad()
    def serve(self, queue: RequestQueue) -> None:
        """Sample a queue's requests in this thread, until it is closed."""
        self._attend(queue)
        if getattr(self.generate, "__func__", None) is Sampler.generate:
            self.answer(queue)
        while requests := queue.take(self.batch_size):
            alike = collections.defaultdict(list)
            for request in requests:
                alike[tuple(request.stop), request.noise is None].append(request)
            for (stop, greedy), group in alike.items():
                calls = self.generate(
                    [request.context for request in group],
                    max_new_tokens=[request.max_new_tokens for request in group],
                    stop=stop,
                    greedy=greedy,
                    noise=[x.noise for x in group if x.noise is not None] or None,
                    continued=True,
                )
                for request, call in zip(group, calls, strict=True):
                    request.answer(call)
            self._attend(queue)

    def answer(self, queue: RequestQueue) -> None:
        """Finish each request of a queue. Those that come join the batch between two tokens."""
        batch, backbone = list[Request](), self.model.backbone
        while batch := batch or queue.take(self.batch_size):
            try:
                with backbone.autocast(enabled=False), for_few_rows(backbone):
                    batch = self._decode(batch, queue)
            except BaseException:
                for request in batch:
                    request.future.cancel()
                raise
            if batch:
                batch += queue.take_waiting(self.batch_size and self.batch_size - len(batch))

    def finish(self, request: Request, call: Call) -> None:
        """Answer a request with a call that has its tokens, and lacks `text` and `truncated`."""
        request.answer(Stops(self.model, request.stop, request.stop_tokens).finish(call))

    def interrupt(self) -> None:
        """Stop for good. Another thread that is sampling gets a `CancelledError`."""
        self._interrupted = True
        self._attend(self._queue)

    def close(self) -> None:
        """Free what it holds. A collector calls this as its run ends."""
        self.release()

    def _attend(self, queue: RequestQueue) -> None:
        """Make this the queue that `interrupt` closes, at once if that has been called."""
        self._queue = queue
        if self._interrupted:
            queue.close(CancelledError("the sampler was interrupted"))

    def release(self) -> None:
        """Free the cache. Until then, or until the weights change, later calls find prefixes."""
        self._cache = None

    def _context(self, prompt: str | list[Message] | list[int], place: str, new: int) -> list[int]:
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
            tokens = prompt
            token_chains.check_range(torch.tensor(tokens), self.model.vocab_size, place)
        else:
            tokens = self._chat.prompt(Prompt(read_prompt(prompt, place), {}, place))
        self.model.check_fits(len(tokens), new, place)
        return tokens

    def _decode(self, batch: list[Request], queue: RequestQueue) -> list[Request]:
        """Sample until the batch is done or is worth laying out anew, and return what is left."""
        version = self.model.backbone.weights_version()
        if self._cache is None or self._cache[0] != version:
            self._cache = (version, self.model.decoder())
        cache, remember = self._cache[1], any(request.continued for request in batch)
        stops = {x: Stops(self.model, x.stop, x.stop_tokens) for x in batch}
        steps = max(x.max_new_tokens - len(x.call.tokens) for x in batch)
        steps, waited = min(steps, _MOST_STEPS) if remember else steps, 0
        chains = [request.context + request.call.tokens for request in batch]
        output = cache.start(chains, steps - 1, remember=remember)
        for step in range(1, steps + 1):
            self._pick(batch, output)
            going = []
            for place, request in enumerate(batch):
                tokens = request.call.tokens
                if len(tokens) == request.max_new_tokens or stops[request].reached(tokens):
                    request.answer(stops[request].finish(request.call))
                elif not request.future.cancelled():
                    going.append(place)
                    if request.on_token:
                        request.on_token()
            batch = [batch[place] for place in going]
            # A new layout copies every row, so it waits until as many steps have been missed.
            waited += queue.waiting() * (remember and len(batch) != self.batch_size)
            if waited >= len(batch) or step == steps:
                break
            output = cache.advance(going, [request.call.tokens[-1] for request in batch])
        return batch

    def _pick(self, batch: list[Request], output: Output) -> None:
        """Add a token to each request's call."""
        alike = collections.defaultdict[tuple[Any, ...], list[int]](list)
        for row, x in enumerate(batch):
            alike[x.noise is None, x.top_log_probs, *x.settings.items()].append(row)
        for (greedy, top, *settings), rows in alike.items():
            group = [batch[row] for row in rows]
            own = output if len(alike) == 1 else output.rows(rows)
            draws = [x.noise[len(x.call.tokens)] for x in group if x.noise is not None]
            noise = None if greedy else torch.stack(draws).unsqueeze(1)
            policy = self.model.settings._replace(**dict(settings))
            if top:
                best = policy.log_probs(own.logits).topk(min(top, self.model.vocab_size))
                for x, ids, numbers in zip(group, best.indices, best.values, strict=True):
                    x.alternatives.append(dict(zip(ids.tolist(), numbers.tolist(), strict=True)))
            columns = (x.squeeze(1).tolist() for x in self.model.pick(own, noise, policy))
            for request, token, log_prob, value in zip(group, *columns, strict=True):
                call: Any = request.call
                call.log_probs.append(log_prob)
                call.values.append(value)
                call.tokens.append(token)  # last, since another thread may be reading
