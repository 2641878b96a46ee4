"""DPO and distillation, against TRL's trainers on the same models and data."""

import copy

import pytest
import torch
from llm_forests import make_batch
from llm_models import save_tiny, tiny_lm, tiny_model, word_tokenizer
from runs import rows
from torch.profiler import ProfilerActivity, profile

import rl_train
from rl_core import UsageError
from rl_envs_llm import CausalLM, GKDLoss
from rl_envs_llm._chains.token_chains import unpad

PAIRS = [
    {"prompt": "a b c d e f", "chosen": " g h", "rejected": " g i j"},
    {"prompt": "b", "chosen": " c d e f", "rejected": " a"},
    {"prompt": "a b j", "chosen": " i", "rejected": " h h"},
]
TRL = {"bf16": False, "use_cpu": True, "activation_checkpointing": False, "report_to": "none"}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "head_dim": 8}


def parts_of(env, loss, module=None, **tables):
    env = {"num_envs": 3, "holdout": 0, "max_new_tokens": 5, **env}
    recipe = {"env": env, "loss": loss, "module": {"model": "student", **(module or {})}, **tables}
    with rl_train.Trainer(recipe, quiet=True) as trainer:
        return trainer.run.components


def tokenizer():
    padded = word_tokenizer()
    padded.pad_token = "<eos>"
    return padded


def assert_same(out, model, wanted, theirs):
    ours = sum(value for key, value in out.items() if key.startswith("loss_"))
    torch.testing.assert_close(ours, wanted, atol=1e-5, rtol=1e-4)
    found, wanted = (
        torch.autograd.grad(x, [*y.parameters()]) for x, y in ((ours, model), (wanted, theirs))
    )
    scale = max(x.abs().max() for x in wanted)
    assert scale > 1e-3
    torch.testing.assert_close(found, wanted, atol=1e-4 * scale, rtol=0)


@pytest.mark.parametrize(
    ("loss_type", "experts", "module"),
    [
        ("sigmoid", False, {}),
        ("hinge", False, {"token_budget": 4}),
        ("ipo", False, {"top_k": 2}),  # which is for samples, and leaves data alone
        ("sigmoid", True, {}),
        ("sigmoid", True, {"token_budget": 4, "activation_checkpointing": True}),
    ],
)
def test_dpo_equals_trls(loss_type, experts, module):
    import datasets
    import trl

    options = {"router_aux_loss_coef": 0.5, **EXPERTS} if experts else {}
    first, later = (
        tiny_model("qwen3_moe" if experts else "llama, eager", n, **options) for n in (0, 1)
    )
    first.save_pretrained("student"), word_tokenizer().save_pretrained("student")
    parts = parts_of(
        {"prompts": PAIRS}, {"name": "dpo", "beta": 0.3, "loss_type": loss_type}, module
    )
    model = parts["module"].model
    model.load_state_dict(later.state_dict())
    out = parts["loss"](next(iter(parts["collector"])))
    assert ("loss_router" in out) == experts

    config = trl.DPOConfig("trl", beta=0.3, loss_type=[loss_type], **TRL)
    data = datasets.Dataset.from_list(PAIRS)
    theirs = trl.DPOTrainer(later, first, config, train_dataset=data, processing_class=tokenizer())
    wanted = theirs._compute_loss(
        theirs.model.train(), theirs.data_collator([*theirs.train_dataset]), False
    )
    assert_same(out, model, wanted, later)
    for key in ("rewards/margins", "rewards/accuracies", "logps/chosen"):
        assert out[key].item() == pytest.approx(theirs._metrics["train"][key][0], abs=1e-4)


def test_a_pairs_prompt_is_computed_once_and_no_cut_parts_a_pair():
    save_tiny("student", "llama")
    env = {"name": "preferences", "prompts": PAIRS, "num_envs": 3, "holdout": 0}
    recipe = {"updates": 1, "env": env, "module": {"model": "student"}}
    whole, cut = (
        rl_train.train(recipe, overrides={"learner.micro_batch_size": size}, quiet=True).metrics
        for size in (None, 1)
    )
    texts = [
        (row["prompt"] + row[side]).split() for row in PAIRS for side in ("chosen", "rejected")
    ]
    prefixes = {tuple(text[: n + 1]) for text in texts for n in range(len(text))}
    assert whole["tokens_computed"] == whole["tokens_computed_reference"] == len(prefixes)
    assert cut["grad_norm"] == pytest.approx(whole["grad_norm"], rel=1e-4)
    for mismatch in ({"loss.name": "sft"}, {"env.name": "prompts", "loss.name": "dpo"}):
        with pytest.raises(UsageError, match="go together"):
            rl_train.train(recipe, overrides={"env.max_new_tokens": 1, **mismatch})


def distillation(env, **options):
    save_tiny("student", "llama, eager")
    teacher = tiny_model("soft-capped", seed=1, hidden_size=16)
    teacher.save_pretrained("teacher"), word_tokenizer().save_pretrained("teacher")
    data = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
    return {"name": env, "prompts": data}, {"name": "gkd", "teacher_model": "teacher", **options}


@pytest.mark.parametrize(
    ("env", "beta", "module"),
    [
        ("prompts", 1.0, {"temperature": 0.7}),
        ("prompts", 0.3, {"token_budget": 3}),
        ("demonstrations", 0.0, {}),
    ],
)
def test_distillation_equals_trls(env, beta, module):
    import datasets
    import trl

    parts = parts_of(*distillation(env, beta=beta), module)
    batch, model = next(iter(parts["collector"])), parts["module"].model
    config = trl.DistillationConfig(
        "trl", beta=beta, temperature=parts["module"].temperature, disable_dropout=True, **TRL
    )
    data = datasets.Dataset.from_dict({"prompt": ["a"] * 8})
    theirs = trl.DistillationTrainer(
        "student", "teacher", args=config, train_dataset=data, processing_class=tokenizer()
    )
    wanted = 0
    for prompt, tokens in zip(
        unpad(batch["observation"], batch["attention_mask"]),
        unpad(batch["action"], batch["mask"][..., 0]),
        strict=True,
    ):
        ids = {"prompt_ids": torch.tensor([prompt]), "completion_ids": torch.tensor([tokens])}
        masks = {key.replace("ids", "mask"): torch.ones_like(x) for key, x in ids.items()}
        wanted += theirs._compute_loss(theirs.model, ids | masks, batch["mask"].sum())[0]
    assert_same(parts["loss"](batch), model, wanted, theirs.model)


def test_a_full_vocabulary_divergence_keeps_to_the_token_budget():
    student, teacher = (
        tiny_model("llama", n, vocab_size=size) for n, size in enumerate((8000, 8064))
    )
    lm = CausalLM(student, tokenizer=word_tokenizer(), token_budget=32)
    batch = make_batch([([2 + n], [*range(n, n + 50)], [True] * 50) for n in range(20)])
    loss, every_logit = GKDLoss(lm, teacher_model=teacher), 4 * 1000 * 8000
    loss(batch[:1])  # the probes run
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        loss(batch)["loss_objective"].backward()
    events = sorted(recorded.profiler.kineto_results.events(), key=lambda x: x.start_ns())
    held = torch.tensor([x.nbytes() for x in events if x.name() == "[memory]"]).cumsum(0)
    assert 4 * 32 * 8000 < held.max() < 0.6 * every_logit


@pytest.mark.parametrize("kind", ["dpo", "prompts", "demonstrations"])
def test_a_run_learns_resumes_exactly_and_evaluates(kind):
    env, loss = distillation(kind)
    if kind == "dpo":
        env, loss = {"prompts": PAIRS}, {"name": "dpo"}
    env |= {"num_envs": 3, "holdout": 0, "max_new_tokens": 4}
    recipe = {
        "env": env,
        "loss": loss,
        "module": {"model": "student"},
        "learner": {"learning_rate": 3e-3},
    }
    whole = rl_train.train(recipe | {"passes": 16}, quiet=True)
    part = rl_train.resume(
        rl_train.train(recipe | {"passes": 5}, quiet=True), overrides={"passes": 16}, quiet=True
    )
    losses = [row["loss_objective"] for row in rows(whole)]
    assert [row["loss_objective"] for row in rows(part)] == losses
    assert losses[-1] < losses[0] / 2
    assert "return_mean" not in whole.metrics
    result = rl_train.evaluate(whole.directory)
    assert (result["episodes"], result.get("accuracy")) == (3, 1 if kind == "dpo" else None)


def test_a_teacher_must_be_another_model_with_the_same_tokens():
    lm, other = tiny_lm(), copy.deepcopy(word_tokenizer())
    lm.tokenizer.add_tokens(["k"])
    tiny_model().save_pretrained("teacher"), other.save_pretrained("teacher")
    for teacher, message in (
        ("teacher", "another tokenizer"),
        (CausalLM("teacher"), "another tokenizer"),
        (CausalLM("teacher").model, "another tokenizer"),
        (lm, "shares its weights"),
        (tiny_model(vocab_size=5), "has 5 tokens"),
    ):
        with pytest.raises(UsageError, match=message):
            GKDLoss(lm, teacher_model=teacher)
