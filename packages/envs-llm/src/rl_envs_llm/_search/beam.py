"""Beam search and best-of-n."""

from typing import Annotated, Any, Literal, NamedTuple

import torch
from annotated_types import Interval

from rl_core import checked
from rl_envs_llm._model import sampling
from rl_envs_llm._search.state import Model, Search, SearchResult, Tokens

Seed = Annotated[int, Interval(ge=0, lt=2**63)]


class _Beam(NamedTuple):
    score: float
    log_prob: float
    tokens: Tokens


@checked
def beam_search(
    model: Model,
    prompt: Any,
    *,
    num_beams: Annotated[int, Interval(ge=1, le=1024)] = 4,
    early_stopping: bool | Literal["never"] = False,
    **options: Any,
) -> SearchResult:
    """Keep the best `num_beams` chains at each length, as transformers' `generate` does.

    With a reward, the likeliest continuations of the beams are ranked by the reward of their
    unfinished text, and the search goes on until every beam has ended.

    Args:
        model: A `CausalLM`, or the name, folder or loaded model from which to make one.
        prompt: A string, or a list of chat messages.
        num_beams: How many chains to keep, and to return.
        early_stopping: Once `num_beams` chains have ended, stop at once (true), when no beam
            scores better at its present length (false), or when none could ("never").
        max_new_tokens: The longest completion; 16 by default.
        reward: Scores completions, in place of their log-probability; as the env's.
        length_penalty: A log-probability is divided by the length to this power; 1 by default.
        eos_token_id: The token or tokens that end a completion; by default, the model's.
        chat: Whether to use the chat template; by default, if the tokenizer has one.
        cache_mb: The most keys and values to hold, in MiB; 1024 by default.
    """
    search = Search(model, prompt, **options)
    beams, ended = [_Beam(0.0, 0.0, ())], []
    while beams:
        candidates = _continuations(search, beams, num_beams)
        ended += [beam for beam in candidates[:num_beams] if search.is_over(beam.tokens)]
        ended = sorted(ended, reverse=True)[:num_beams]
        beams = [beam for beam in candidates if not search.is_over(beam.tokens)][:num_beams]
        search.record(beam.tokens for beam in beams)
        if beams and len(ended) == num_beams:
            hope = beams[0].score
            if early_stopping == "never" and search.length_penalty > 0:
                hope = beams[0].log_prob / search.max_new_tokens**search.length_penalty
            # One beam is greedy decoding, which transformers ends at the first EOS.
            hopeless = search.reward is None and (hope <= ended[-1].score or num_beams == 1)
            if early_stopping is True or hopeless:
                break
    search.finish([beam.tokens for beam in ended], [beam.log_prob for beam in ended])
    return search.result()


def _continuations(search: Search, beams: list[_Beam], width: int) -> list[_Beam]:
    """The likeliest continuations, best first: enough that `width` of them have not ended."""
    log_probs = search.log_probs([beam.tokens for beam in beams])
    totals = log_probs + log_probs.new_tensor([[beam.log_prob] for beam in beams])
    count = min(max(2, 1 + len(search.ends)) * width, int(totals.isfinite().sum()))
    values, places = (x.tolist() for x in totals.flatten().topk(count))
    choices = (divmod(place, totals.shape[1]) for place in places)
    tokens = [(*beams[row].tokens, token) for row, token in choices]
    return sorted(map(_Beam, search.scores(tokens, values), values, tokens), reverse=True)


@checked
def best_of_n(
    model: Model,
    prompt: Any,
    *,
    n: Annotated[int, Interval(ge=1, le=100_000)] = 16,
    temperature: Annotated[float, Interval(ge=0.01, le=100)] = 1.0,
    seed: Seed = 0,
    **options: Any,
) -> SearchResult:
    """Sample `n` completions and rank them.

    Args:
        model: As for `beam_search`, from which `max_new_tokens` and the later options apply too.
        prompt: A string, or a list of chat messages.
        n: How many to sample. Equal ones merge, and count as visits in the forest.
        temperature: For sampling. A chain's `log_prob` is the model's own, at temperature 1.
        seed: Seeds the sampling.
    """
    search = Search(model, prompt, **options)
    generator = torch.Generator().manual_seed(seed)
    for start in range(0, n, search.batch_size):
        chains: list[Tokens] = [()] * min(search.batch_size, n - start)
        totals = [0.0] * len(chains)
        while rows := [row for row, tokens in enumerate(chains) if not search.is_over(tokens)]:
            log_probs = search.log_probs([chains[row] for row in rows])
            noise = torch.rand(len(rows), 1, generator=generator)
            tokens = sampling.sample(sampling.log_probs(log_probs, temperature), noise)
            picked = (x.squeeze(1).tolist() for x in (tokens, log_probs.gather(1, tokens)))
            for row, token, log_prob in zip(rows, *picked, strict=True):
                chains[row] += (token,)
                totals[row] += log_prob
        search.finish(chains, totals)
    return search.result()
