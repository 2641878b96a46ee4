"""The table of loss variants in the manual, against TRL's trainers on the same model and batch."""

import re
import tomllib
from pathlib import Path

import pytest
import torch
from llm_models import save_tiny, word_tokenizer

import rl_train

MANUAL = Path(__file__).parents[2] / "docs" / "language-models.md"
NEW_TOKENS, SAMPLES = 6, 4
TRL = {
    "GRPO, as in its paper": {"loss_type": "grpo", "beta": 0.04, "use_bias_correction_kl": False},
    "DAPO": {"loss_type": "dapo", "epsilon_high": 0.28, "mask_truncated_completions": True},
    "Dr. GRPO": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "GSPO": {"loss_type": "grpo", "importance_sampling_level": "sequence"},
    "CISPO": {"loss_type": "cispo", "epsilon_high": 5.0},
    "RLOO": {"beta": 0.05},
    "An unbiased KL gradient": {"loss_type": "dapo", "beta": 0.04},
}


def settings(name):
    (row,) = re.findall(rf"^\| {re.escape(name)} \|(.*)\|$", MANUAL.read_text(), re.MULTILINE)
    given = tomllib.loads("\n".join(re.findall(r"`([\w.]+ = [^`]+)`", row)))
    found = {f"{table}.{key}": x for table, keys in given.items() for key, x in keys.items()}
    return found | ({"loss.max_completion_length": NEW_TOKENS} if "max_comp" in row else {})


def moved(model, seed):
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data += 0.12 * torch.randn(weight.shape, generator=generator)


def trl_trainer(name, model, returns):
    import datasets
    import trl

    kind = "RLOO" if name == "RLOO" else "GRPO"
    config = getattr(trl, f"{kind}Config")(
        "trl",
        per_device_train_batch_size=len(returns),
        num_generations=SAMPLES,
        max_completion_length=NEW_TOKENS,
        num_iterations=2,  # so that it keeps the log-probabilities that sampled
        bf16=False,
        use_cpu=True,
        activation_checkpointing=False,
        disable_dropout=True,
        report_to="none",
        **TRL[name],
    )
    tokenizer = word_tokenizer()
    tokenizer.pad_token = "<eos>"
    trainer = getattr(trl, f"{kind}Trainer")(
        "tiny",
        lambda **_: returns,
        config,
        train_dataset=datasets.Dataset.from_dict({"prompt": ["a"] * len(returns)}),
        processing_class=tokenizer,
    )
    trainer.model.load_state_dict(model.state_dict())
    trainer.current_gradient_accumulation_steps = 1
    trainer.model.train()
    return trainer


@pytest.mark.parametrize("name", TRL)
def test_loss_and_gradient_equal_trls(name):
    env = {
        "name": "prompts",
        "prompts": ["a b c", "d", "a b e"],
        "reward": lambda completion_ids: sum(completion_ids) / 10,
        "num_envs": 3,
        "max_new_tokens": NEW_TOKENS,
        "holdout": 0,
    }
    module = {"model": save_tiny("tiny", "llama, eager")}
    recipe = {"env": env, "module": module, "collector": {"samples": SAMPLES}}
    with rl_train.Trainer(recipe, overrides=settings(name), quiet=True) as trainer:
        parts = trainer.run.components
    model = parts["module"].model
    moved(model, 0)  # from the reference
    batch = parts["estimator"](next(iter(parts["collector"])))
    assert 0 < batch["next", "truncated"].sum() < len(batch)

    prompts, completions = (
        [row[real].tolist() for row, real in zip(*pair, strict=True)]
        for pair in (
            (batch["observation"], batch["attention_mask"]),
            (batch["action"], batch["mask"][..., 0]),
        )
    )
    theirs = trl_trainer(name, model, [sum(x) / 10 for x in completions])
    groups = iter([(completions, None, None)])
    theirs._generate_single_turn = lambda *_, **__: completions if name == "RLOO" else next(groups)
    inputs = theirs._generate_and_score_completions(
        [{"prompt": word_tokenizer().decode(x)} for x in prompts]
    )

    for each in (model, theirs.model):  # from the policy that sampled
        moved(each, 1)
    out = parts["loss"](batch)
    ours = sum(value for key, value in out.items() if key.startswith("loss_"))
    wanted = theirs._compute_loss(theirs.model, inputs)
    assert out["clip_fraction"] > 0
    # TRL adds 1e-4 to each group's deviation.
    torch.testing.assert_close(ours, wanted, atol=1e-5, rtol=1e-3)
    gradients = torch.autograd.grad(ours, [*model.parameters()])
    wanted = torch.autograd.grad(wanted, [*theirs.model.parameters()])
    scale = max(x.abs().max() for x in wanted)
    torch.testing.assert_close(gradients, wanted, atol=1e-3 * scale, rtol=0)
