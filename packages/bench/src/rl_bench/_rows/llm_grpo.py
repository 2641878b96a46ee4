"""One GRPO step on distilgpt2 in float32: sample, score, backward, clip and AdamW."""

import functools
import random
import tempfile
from typing import Any, NamedTuple

import torch

from rl_bench._harness.side import Rows, Side
from rl_bench._rows.llm import MODEL
from rl_envs_llm import CausalLM, CompletionCollector, PromptEnv
from rl_objectives import GroupRelativeEstimator, GRPOLoss
from rl_train import OnPolicyLearner

LEARNING_RATE = 1e-6
WORDS = [" the", " river", " and", " house", " saw", " a", " green", " of", " dog", " was"]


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


def rows() -> Rows:
    usual, few_shot = _Shape(2, 8, 192, 16), _Shape(8, 4, 432, 16, common_tokens=400)
    others = [_Shape(2, 8, 4, 48), _Shape(8, 2, 8, 8)]  # little to share
    return {
        f"{usual}": functools.partial(_row, usual, _unshared, 2.5),
        f"{usual}, TRL": functools.partial(_row, usual, _trl, None),
        f"{few_shot}, TRL": functools.partial(_row, few_shot, _trl, None),
        "4 completions of 512, 151,936 words": _large_vocabulary,
        **{f"{shape}": functools.partial(_row, shape, _unshared, 0.95) for shape in others},
    }


def _large_vocabulary() -> dict[str, Any]:
    """For its peak memory. The model is tiny, so nearly all of that would be logits."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(vocab_size=151_936, num_attention_heads=2, **sizes)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = CausalLM(transformers.LlamaForCausalLM(config), tokenizer=tokenizer)
    return {"ours": _stepping(model, _Shape(1, 4, 8, 512))}


def _row(shape: _Shape, peer: Any, target: float | None) -> dict[str, Any]:
    def check(ours: _Shape, theirs: _Shape) -> None:
        assert ours == theirs == shape._replace(common_tokens=0), (
            f"the work differs: {ours} and {theirs}"
        )

    ours = _ours(shape, share=True)
    return {"ours": ours, "peer": functools.partial(peer, shape), "check": check, "target": target}


def _length(completions: list[str], **_: Any) -> list[float]:
    return [float(len(text)) for text in completions]


def _ours(shape: _Shape, share: bool) -> Side:
    return _stepping(CausalLM(MODEL, share_prompts=share), shape)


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


def _unshared(shape: _Shape) -> dict[str, Side]:
    return {"share_prompts = false": _ours(shape, share=False)}


def trl_trainer(inputs: list[dict[str, str]], samples: int, new_tokens: int) -> Any:
    """Its fastest form in float32: no dropout, checkpointing, reference, logging or saving."""
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    loaded = CausalLM(MODEL)
    loaded.tokenizer.pad_token = loaded.tokenizer.eos_token
    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            per_device_train_batch_size=len(inputs),
            num_generations=samples,
            max_completion_length=new_tokens,
            generation_kwargs={"min_new_tokens": new_tokens},
            learning_rate=LEARNING_RATE,
            bf16=False,
            use_cpu=True,
            activation_checkpointing=False,
            disable_dropout=True,
            report_to="none",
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


def _trl(shape: _Shape) -> dict[str, Side]:
    inputs = [{"prompt": text} for text in shape.texts() for _ in range(shape.samples)]
    trainer = trl_trainer(inputs, shape.samples, shape.new_tokens)

    def step() -> _Shape:
        trainer.training_step(trainer.model, inputs, None)
        assert torch.nn.utils.clip_grad_norm_(trainer.model.parameters(), 1.0) > 0
        trainer.optimizer.step()
        trainer.model.zero_grad()
        (batch,) = trainer._buffered_inputs
        return _done(batch["prompt_ids"], batch["completion_mask"])

    return {"TRL": step}
