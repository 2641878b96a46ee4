"""One GRPO step: sample, score, backward, clip and AdamW. Most are on distilgpt2, in float32."""

import functools
import random
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from rl_bench._harness.side import Rows, Side
from rl_bench._rows.llm import MODEL
from rl_bench._rows.work import same_work
from rl_envs_llm import CausalLM, CompletionCollector, PromptEnv
from rl_objectives import GroupRelativeEstimator, GRPOLoss
from rl_train import OnPolicyLearner

LEARNING_RATE = 1e-6
WORDS = [" the", " river", " and", " house", " saw", " a", " green", " of", " dog", " was"]
_TINY = {"vocab_size": 151_936, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
_TINY |= {"num_attention_heads": 2}
_LLAMA_1B = {"vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 8192}
_LLAMA_1B |= {"num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA_1B |= {"tie_word_embeddings": True}
_Load = Callable[..., CausalLM]


class _Shape(NamedTuple):
    prompts: int
    samples: int
    prompt_tokens: int
    new_tokens: int
    common_tokens: int = 0  # of a prompt's, how many all the prompts share

    def __str__(self) -> str:
        sizes = (self.common_tokens, self.prompt_tokens - self.common_tokens, self.new_tokens)
        return f"{self.prompts}x{self.samples}, {'+'.join(str(x) for x in sizes if x)} tokens"

    def texts(self) -> list[str]:
        """Each word is one token."""
        draw = random.Random(0).choices  # after one repeated word, a group's samples are all equal
        common, own = draw(WORDS, k=self.common_tokens), self.prompt_tokens - self.common_tokens
        return ["".join(common + draw(WORDS, k=own)) for _ in range(self.prompts)]


def rows(device: str = "cpu") -> Rows:
    usual, few_shot = _Shape(2, 8, 192, 16), _Shape(8, 4, 432, 16, common_tokens=400)
    others = [_Shape(2, 8, 4, 48), _Shape(8, 2, 8, 8)]  # little to share
    row = functools.partial(_row, functools.partial(CausalLM, MODEL, device=device))
    large = functools.partial(_random_llama, _LLAMA_1B, device, mixed_precision=True)
    of_large = [] if device == "cpu" else [_Shape(2, 8, 512, 128), _Shape(2, 8, 128, 256)]
    return {
        f"{usual}": functools.partial(row, usual, _unshared, 2.5),
        f"{usual}, TRL": functools.partial(row, usual, _trl, None),
        f"{few_shot}, TRL": functools.partial(row, few_shot, _trl, None),
        "4 completions of 512, 151,936 words": functools.partial(_large_vocabulary, device),
        **{f"{shape}": functools.partial(row, shape, _unshared, 0.95) for shape in others},
        **{f"1B, {x}, TRL": functools.partial(_row, large, x, _trl, None) for x in of_large},
    }


def _random_llama(sizes: dict[str, int], device: str, **options: Any) -> CausalLM:
    import transformers

    with torch.device(device):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    return CausalLM(model, tokenizer=MODEL, **options)


def _large_vocabulary(device: str) -> dict[str, Any]:
    """For its peak memory. The model is tiny, so nearly all of that would be logits."""
    return {"ours": _stepping(_random_llama(_TINY, device), _Shape(1, 4, 8, 512))}


def _row(load: _Load, shape: _Shape, peer: Any, target: float | None) -> dict[str, Any]:
    def check(ours: _Shape, theirs: _Shape) -> None:
        same_work(ours, theirs)
        same_work(ours, shape._replace(common_tokens=0))

    ours, theirs = _stepping(load(), shape), functools.partial(peer, load, shape)
    return {"ours": ours, "peer": theirs, "check": check, "target": target}


def _length(completions: list[str], **_: Any) -> list[float]:
    return [float(len(text)) for text in completions]


def grpo_learner(model: CausalLM) -> OnPolicyLearner:
    return OnPolicyLearner(
        GRPOLoss(model, entropy_coeff=0.0),
        GroupRelativeEstimator(),
        epochs=1,
        minibatch_size=None,
        learning_rate=LEARNING_RATE,
    )


def _stepping(model: CausalLM, shape: _Shape) -> Side:
    model.eos_token_ids = []  # so that every step does the same work
    sizes = {"num_envs": shape.prompts, "max_new_tokens": shape.new_tokens}
    env = PromptEnv(model, prompts=shape.texts(), reward=_length, holdout=0, **sizes)  # type: ignore[arg-type]
    batches = iter(CompletionCollector(env, model, samples=shape.samples))
    learner = grpo_learner(model)

    def step() -> _Shape:
        batch = next(batches)
        assert learner.update(batch)["grad_norm"] > 0, "the step had no gradient"
        return _done(batch["observation"], batch["mask"][..., 0])

    return step


def _done(prompts: Any, real: Any) -> _Shape:
    groups = len(prompts.unique(dim=0))
    return _Shape(groups, len(prompts) // groups, prompts.shape[1], int(real.sum()) // len(real))


def _unshared(load: _Load, shape: _Shape) -> dict[str, Side]:
    return {"share_prompts = false": _stepping(load(share_prompts=False), shape)}


def trl_trainer(
    loaded: CausalLM, inputs: list[dict[str, str]], samples: int, new_tokens: int, **options: Any
) -> Any:
    """Its fastest form without vLLM: no dropout, checkpointing, reference, logging or saving."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    loaded.tokenizer.pad_token = loaded.tokenizer.eos_token
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            per_device_train_batch_size=len(inputs),
            num_generations=samples,
            max_completion_length=new_tokens,
            generation_kwargs={"min_new_tokens": new_tokens},
            learning_rate=LEARNING_RATE,
            bf16=loaded.backbone.mixed,
            use_cpu=loaded.backbone.device.type == "cpu",
            activation_checkpointing=False,
            disable_dropout=True,
            report_to="none",
            **options,
        )
        trainer = GRPOTrainer(
            loaded.model,
            _length,
            config,
            train_dataset=Dataset.from_list(inputs),
            processing_class=loaded.tokenizer,
        )
    trainer.create_optimizer()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def _trl(load: _Load, shape: _Shape) -> dict[str, Side]:
    """On a GPU it can also batch continuously, with CUDA graphs. That keeps no float32 weights."""
    loaded = load()
    forms = {"TRL": _trl_stepping(loaded, shape)}
    if loaded.backbone.device.type == "cuda":
        forms["TRL, continuous batching"] = _trl_stepping(
            load(),
            shape,
            use_transformers_continuous_batching=True,
            transformers_continuous_batching_config={"max_memory_percent": 0.1},
        )
    return forms


def _trl_stepping(loaded: CausalLM, shape: _Shape, **options: Any) -> Side:
    inputs = [{"prompt": text} for text in shape.texts() for _ in range(shape.samples)]
    trainer = trl_trainer(loaded, inputs, shape.samples, shape.new_tokens, **options)

    def step() -> _Shape:
        trainer.training_step(trainer.model, inputs, None)
        assert torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0) > 0
        trainer.optimizer.step()
        trainer.model.zero_grad()
        (batch,) = trainer._buffered_inputs
        unpadded = batch["prompt_ids"][:, batch["prompt_mask"].any(0).bool()]
        return _done(unpadded, batch["completion_mask"])

    return step
