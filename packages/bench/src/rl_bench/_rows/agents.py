"""An agent's episodes on distilgpt2 in float32: sampling them, and one update on their calls."""

import functools
import itertools
import random
from collections.abc import Callable
from typing import Any

import torch

from rl_bench._harness.side import Rows, Side
from rl_bench._rows.llm import MODEL
from rl_bench._rows.llm_grpo import WORDS, grpo_learner, trl_trainer
from rl_bench._rows.work import same_work
from rl_envs_llm import CausalLM, Episode, PromptEnv, Sampler, make_batch

_TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"
_TASKS, _MOST_TURNS, _MOST_TOKENS = 2, 6, 24
_Turns = list[tuple[int, str]]  # how many tokens the model says, and what a tool then answers


def rows(device: str = "cpu") -> Rows:
    return {
        "sampling 16 episodes": functools.partial(_sampling_row, device),
        "an update on 8 episodes": functools.partial(_update_row, device),
    }


def _text(draw: random.Random, tokens: int) -> str:
    return "".join(draw.choices(WORDS, k=tokens))


def _prompts() -> list[str]:
    """192 tokens of instructions, and 32 of a task."""
    draw = random.Random(0)
    instructions = _text(draw, 192)
    return [instructions + _text(draw, 32) for _ in range(_TASKS)]


def _scripts(episodes: int) -> list[_Turns]:
    """Each has 2 to 6 turns of 4 to 24 tokens, with a reply of 24."""
    draw = random.Random(1)
    lengths = [draw.randint(2, _MOST_TURNS) for _ in range(episodes)]
    return [[(draw.randint(4, _MOST_TOKENS), _text(draw, 24)) for _ in range(n)] for n in lengths]


def _model(device: str) -> CausalLM:
    model = CausalLM(MODEL, chat_template=_TEMPLATE, device=device)
    model.eos_token_ids = []  # so that every batch is the same work
    return model


def _playing(model: CausalLM, episodes: int) -> tuple[Callable[[], list[Episode]], PromptEnv]:
    """Through the endpoint, with OpenAI's client."""
    scripts = itertools.cycle(_scripts(episodes))

    async def agent(client: Any, prompt: str) -> float:
        messages = [{"role": "user", "content": prompt}]
        for tokens, result in next(scripts):
            create = client.chat.completions.create
            reply = await create(model="policy", messages=messages, max_tokens=tokens)
            messages += [reply.choices[0].message, {"role": "user", "content": result}]
        return len(str(messages))

    sizes: Any = {"num_envs": _TASKS, "max_turns": _MOST_TURNS, "max_new_tokens": _MOST_TOKENS}
    env = PromptEnv(model, prompts=[*_prompts()], agent=agent, holdout=0, **sizes)
    return functools.partial(env.play, Sampler(model), samples=episodes // _TASKS), env


def _sampling_row(device: str) -> dict[str, Any]:
    play, env = _playing(_model(device), 16)

    def ours() -> int:
        return sum(len(call.tokens) for episode in play() for call in episode.calls)

    peer = functools.partial(_continuous_batching, 16, device)
    return {"ours": ours, "peer": peer, "check": same_work, "close": env.close, "target": 1.5}


def _continuous_batching(episodes: int, device: str) -> dict[str, Side]:
    """With no HTTP. Each next turn is sent as one ends, and prefixes are shared in pages.

    Its default pages of 256 tokens would share little. These sizes were the fastest of those tried.
    """
    import transformers

    loaded, scripts = _model(device), _scripts(episodes)
    generation = transformers.GenerationConfig(do_sample=True, top_k=None, eos_token_id=-1)

    def play() -> int:
        config = transformers.ContinuousBatchingConfig(
            page_size=16, num_blocks=1024, max_batch_tokens=64
        )
        texts = [text for text in _prompts() for _ in range(episodes // _TASKS)]
        turns, sampled = [0] * episodes, 0
        with loaded.model.continuous_batching_context_manager(
            generation, continuous_batching_config=config, warmup=False
        ) as manager:

            def send(row: int) -> None:
                tokens, name = loaded.tokenizer.encode(texts[row]), f"{row} {turns[row]}"
                manager.add_request(tokens, name, max_new_tokens=scripts[row][turns[row]][0])

            for row in range(episodes):
                send(row)
            for _ in range(sum(map(len, scripts))):
                result = manager.get_result(timeout=600)
                row, said = int(result.request_id.split()[0]), result.generated_tokens
                texts[row] += loaded.tokenizer.decode(said) + scripts[row][turns[row]][1]
                turns[row], sampled = turns[row] + 1, sampled + len(said)
                if turns[row] < len(scripts[row]):
                    send(row)
        return sampled

    return {"transformers": play}


def _update_row(device: str) -> dict[str, Any]:
    model = _model(device)
    play, env = _playing(model, 8)
    episodes, learner = play(), grpo_learner(model)
    env.close()

    def ours() -> int:
        batch = make_batch(model, episodes)
        assert learner.update(batch)["grad_norm"] > 0, "the step had no gradient"
        return int(batch["acted"].sum())

    peer = functools.partial(_trl, episodes, device)
    return {"ours": ours, "peer": peer, "check": same_work, "target": 5}


def _trl(episodes: list[Episode], device: str) -> dict[str, Side]:
    """Each call is a row. They go by length, four at a time, so that little is padding."""
    calls = [(call, (-1.0) ** n) for n, episode in enumerate(episodes) for call in episode.calls]
    calls.sort(key=lambda pair: len(pair[0].context))
    total, parts = sum(len(call.tokens) for call, _ in calls), []
    for part in (calls[first : first + 4] for first in range(0, len(calls), 4)):
        inputs = {"advantages": torch.tensor([advantage for _, advantage in part])}
        for name, side, chains in (
            ("prompt", "left", [torch.tensor(call.context) for call, _ in part]),
            ("completion", "right", [torch.tensor(call.tokens) for call, _ in part]),
        ):
            padded = torch.nn.utils.rnn.pad_sequence(chains, True, -1, side)
            inputs |= {f"{name}_ids": padded.clamp(min=0), f"{name}_mask": (padded >= 0).long()}
        inputs["num_items_in_batch"] = torch.tensor(total)
        parts.append({key: x.to(device) for key, x in inputs.items()})
    trainer = trl_trainer(
        CausalLM(MODEL, device=device), [{"prompt": "unused"}] * 8, 8, _MOST_TOKENS
    )

    def step() -> int:
        trainer.model.train()
        for inputs in parts:
            trainer.compute_loss(trainer.model, inputs).backward()
        assert torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0) > 0
        trainer.optimizer.step()
        trainer.model.zero_grad()
        return sum(int(inputs["completion_mask"].sum()) for inputs in parts)

    return {"TRL": step}
