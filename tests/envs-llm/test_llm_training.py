"""Fine-tuning as a user does it: a recipe, a prompts file and a reward in a file."""

import json
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from llm_models import save_tiny, tiny_lm, tiny_model, word_tokenizer

import rl_core
import rl_train
from rl_core import UsageError
from rl_envs_llm import CausalLM, CompletionCollector, PromptEnv
from rl_envs_llm._chains.token_chains import unpad
from rl_train._recipe.files import read
from rl_train._recipe.plan import Plan

RECIPE = """
frames = 2500

[env]
name = "prompts"
prompts = "prompts.csv"
reward = "rewards.py:score"
max_new_tokens = 2
holdout = 0.0

[module]
model = "tiny"

[collector]
samples = 16

[learner]
learning_rate = 3e-3
"""
REWARDS = """
def score(completion, answer):
    return completion.split()[:1] == [answer]

def raises(prompt):
    return 1 / (prompt != "c")

def nan(prompt):
    return float("nan") if prompt == "c" else 0

def raises_in_a_batch(prompts, completions, **columns):
    return [raises(prompt) for prompt in prompts]

def misspelt(completion, anwser):
    return 0

def forgets_to_return(completion):
    pass
"""
TEMPLATE = (
    "{% for m in messages %}{{ 'i' if m.role == 'system' else 'h' }} {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}j{% endif %}"
)


@pytest.fixture
def recipe(tmp_path):
    """In a folder of its own, which is not the current one."""
    folder = tmp_path / "project"
    save_tiny(folder / "tiny", "llama")
    (folder / "prompts.csv").write_text("prompt,answer\na b,d\nc,e\n")
    (folder / "rewards.py").write_text(REWARDS)
    (folder / "recipe.toml").write_text(RECIPE)
    return folder / "recipe.toml"


def rows(run):
    return [json.loads(x) for x in (run.directory / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"loss.name": "ppo-clip", "loss.normalize_advantage": True},
        {"module.lora_rank": 4, "learner.learning_rate": 1e-2, "loss.kl_to_ref_coeff": 0.01},
    ],
    ids=["grpo", "ppo", "lora"],
)
def test_a_run_learns_evaluates_and_loads_with_transformers(recipe, overrides):
    run = rl_train.train(recipe, out="run", overrides=overrides, quiet=True)
    first, *_, last = rows(run)
    assert first["return_mean"] < 0.3 < 0.8 < last["return_mean"]
    assert max(row["kl"] for row in rows(run)) < 1e-8
    assert rl_train.evaluate("run", episodes=4)["return_mean"] == 1

    trained = run.components["module"]
    assert bool(trained.value_head.weight.any()) == ("loss.name" in overrides)
    model = transformers.AutoModelForCausalLM.from_pretrained("run/model")
    tokens = transformers.AutoTokenizer.from_pretrained("run/model")("a b", return_tensors="pt")
    logits = model(tokens["input_ids"]).logits
    torch.testing.assert_close(logits, trained.model(tokens["input_ids"]).logits, atol=1e-4, rtol=0)
    assert logits[0, -1].argmax() == 5
    if "module.lora_rank" in overrides:
        assert first["kl_to_ref"] < 1e-8 < 0.1 < last["kl_to_ref"]
        saved = safetensors.torch.load_file(max(Path("run").rglob("weights.safetensors")))
        assert all("lora_" in key or "value_head" in key for key in saved)


def test_micro_batches_bound_a_pass_and_leave_the_gradient_alone(recipe, monkeypatch):
    sizes, get_dist = [], CausalLM.get_dist
    monkeypatch.setattr(
        CausalLM, "get_dist", lambda lm, td: sizes.append(len(td)) or get_dist(lm, td)
    )
    overrides = {"frames": 1, "env.reward": lambda completion_ids: sum(completion_ids)}
    whole, cut = (
        rl_train.train(recipe, overrides={**overrides, "learner.micro_batch_size": n}, quiet=True)
        for n in (None, 5)
    )
    assert sizes == [64] + [4] * 16
    assert cut.metrics["grad_norm"] == pytest.approx(whole.metrics["grad_norm"], rel=1e-4)
    assert whole.metrics["grad_norm"] > 0


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("env.reward=rewards.py:raises", "raised ZeroDivisionError('division by zero') for line 3"),
        ("env.reward=rewards.py:raises_in_a_batch", "for line 3 of prompts.csv"),
        ("env.reward=rewards.py:nan", "returned nan for line 3 of prompts.csv"),
        ("env.reward=rewards.py:forgets_to_return", "returned None for line"),
        ("env.reward=rewards.py:misspelt", "line 2 of prompts.csv does not have. Did you mean 'an"),
        ("env.reward=rewards.py:scor", "rewards.py has no 'scor'. Did you mean 'score'?"),
        ("env.reward=other.py:score", "no file other.py"),
        ("env.max_new_tokens=64", "max_length of 64 (first line 2 of prompts.csv, with 66)"),
        ("env.chat=true", "no chat template"),
        ("collector.samples=1", "at least 2"),
        ("loss.name=ppo-kl", "does not store the logits"),
        ("module.model=./project", "cannot load './project' as a model's folder"),
    ],
)
def test_a_mistake_is_named(recipe, cli, setting, message):
    result = cli("train", recipe, "--set", setting)
    assert result.status == 2
    assert message in result.err


def test_remote_code_and_pickles_stay_off(tmp_path):
    folder = Path(save_tiny(tmp_path / "model"))
    config = json.loads((folder / "config.json").read_text())
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (folder / "own.py").write_text("open('ran', 'w')")
    own = {**config, "model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(own))
    with pytest.raises(UsageError, match="trust_remote_code"):
        CausalLM(folder)
    assert not Path("ran").exists()

    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors").unlink()
    torch.save(tiny_model().state_dict(), folder / "pytorch_model.bin")
    with pytest.raises(UsageError, match="safetensors"):
        CausalLM(folder)


@pytest.mark.parametrize("library", ["transformers", "peft"])
def test_a_missing_extra_gives_its_install_command(recipe, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(UsageError, match=f"pip install {library}"):
        CausalLM(recipe.with_name("tiny"), lora_rank=2)


def test_export_overwrites_nothing(recipe):
    with pytest.raises(UsageError, match="already exists"):
        tiny_lm().export(recipe.parent)
    assert recipe.exists()


def test_chat_templates_apply_and_rewards_get_the_users_own_prompt():
    lm, seen = CausalLM(tiny_model(), tokenizer=word_tokenizer(TEMPLATE)), {}
    conversation = [{"role": "system", "content": "b"}, {"role": "user", "content": "c"}]
    prompts = [{"prompt": "a", "n": 0}, {"prompt": conversation, "n": 1}]

    def reward(prompts, completions, n):
        seen.update(zip(n, zip(prompts, completions, strict=True), strict=True))
        return n

    env = PromptEnv(
        lm, prompts=prompts, reward=reward, system="g", num_envs=2, max_new_tokens=1, holdout=0
    )
    batch = next(iter(CompletionCollector(env, lm, samples=1)))
    texts = map(lm.tokenizer.decode, unpad(batch["observation"], batch["attention_mask"]))
    scores = dict(zip(texts, batch["next", "reward"].flatten().tolist(), strict=True))
    assert scores == {"i g h a j": 0, "i b h c j": 1}
    assert (seen[0][0], seen[1][0]) == ("a", conversation)
    assert isinstance(seen[0][1], str)
    assert seen[1][1][0]["role"] == "assistant"


def test_evaluation_gets_only_prompts_that_training_never_draws():
    lm = tiny_lm()
    prompts = [f"{x} {y}" for x in "abcdefghij" for y in "abcde"]

    def drawn(prompts, count, **options):
        td = PromptEnv(
            lm, prompts=prompts, reward=lambda: 0, num_envs=count, max_new_tokens=1, **options
        ).reset()
        return lm.tokenizer.batch_decode(td["observation"])

    trained, unseen = drawn(prompts, 45), drawn(prompts[::-1] * 2, 10, evaluation=True)
    assert sorted(trained + list(set(unseen))) == prompts
    assert set(drawn(prompts, 3, eval_prompts=["j j"], evaluation=True)) == {"j j"}
    answers = [
        {row["answer"] for row in rl_core.make("prompts", "lastword", evaluation=x)}
        for x in (False, True)
    ]
    assert len(answers[1]) > 50
    assert not answers[0] & answers[1]


@pytest.mark.parametrize(
    ("rows", "held"),
    [
        ([{"prompt": word, "n": n} for n, word in enumerate("abcdefghi")], 1),
        ([{"prompt": "a", "n": n} for n in range(100)], 10),
        ([{"prompt": "a " * (1 if n < 2 else 70) + x, "n": n} for n, x in enumerate("abcdefg")], 1),
    ],
    ids=["nine prompts", "one text", "most are too long"],
)
def test_few_prompts_still_leave_some_for_evaluation(rows, held):
    options = {"prompts": rows, "reward": lambda: 0, "max_new_tokens": 1}
    trained, unseen = (
        {row.columns["n"] for row in PromptEnv(tiny_lm(), evaluation=x, **options).prompts}
        for x in (False, True)
    )
    assert len(unseen) == held
    assert trained == {row["n"] for row in rows if len(row["prompt"]) < 9} - unseen


def test_saved_state_continues_with_the_same_batches():
    lm = tiny_lm()

    def build():
        env = PromptEnv(lm, prompts=list("abcde"), reward=lambda: 0, num_envs=3, max_new_tokens=3)
        return env, CompletionCollector(env, lm, samples=2)

    old, new = build(), build()
    old[0].set_seed(5)
    batches = iter(old[1])
    next(batches), next(batches)
    for fresh, used in zip(new, old, strict=True):
        fresh.load_state_dict(used.state_dict())
    for _, ours, theirs in zip(range(3), new[1], batches, strict=False):
        assert (ours == theirs).all()


@pytest.mark.parametrize(
    ("completion", "answer", "matches"),
    [
        (' "Paris".', "paris", "whole start end anywhere"),
        ("New York, I think", "New York", "start anywhere"),
        ("2 + 2 = 4.", 4, "end anywhere"),
        ("a cat sat", "cat", "anywhere"),
        ("1,200", 1200.0, "whole start end anywhere"),
        ("cats", "cat", ""),
        ("4.5 or -4 or 14", "4", ""),
        ("", "a b", ""),
    ],
)
def test_match(completion, answer, matches):
    for where in ("whole", "start", "end", "anywhere"):
        reward = rl_core.make("reward", "match", where=where)
        assert reward(completion=completion, answer=answer) == (where in matches)


@pytest.mark.parametrize(
    "name",
    ["lastword-grpo", "lastword-ppo", "chat-grpo", "secrets-grpo", "lastword-sft", "lastword-dpo"],
)
def test_a_shipped_recipe_runs(name, tmp_path):
    assert "/" in Plan(read(rl_core.load("recipe", name))).record()[0]["module"]["model"]
    overrides = {"module.model": save_tiny(tmp_path / "tiny", "llama"), "frames": 1}
    assert rl_train.train(name, overrides=overrides, quiet=True).metrics["updates"] == 1


def test_so_does_that_of_distillation(capsys):
    tiny = save_tiny("tiny", "llama")
    overrides = dict.fromkeys(("module.model", "module.tokenizer", "loss.teacher_model"), tiny)
    run = rl_train.train("chat-gkd", overrides=overrides | {"updates": 1})
    assert "divergence" in capsys.readouterr().err
    assert run.metrics["loss_objective"] == pytest.approx(0, abs=1e-6)  # it is its own teacher


@pytest.mark.parametrize("lora", [{}, {"module.lora_rank": 4}], ids=["whole", "lora"])
def test_a_resumed_run_equals_an_unbroken_one_and_exports(recipe, cli, lora):
    overrides = {"loss.kl_to_ref_coeff": 0.1, **lora}
    whole = rl_train.train(recipe, overrides={**overrides, "frames": 500}, quiet=True)
    part = rl_train.train(recipe, out="run", overrides={**overrides, "frames": 200}, quiet=True)
    assert cli("resume", "run", "--frames", 500).status == 0
    for key in ("frames", "return_mean", "kl_to_ref", "grad_norm"):
        assert [row[key] for row in rows(part)] == [row[key] for row in rows(whole)]
    assert cli("export", "run", "--out", "exported").status == cli("report", "run").status == 0
    assert isinstance(rl_train.load_policy("run"), CausalLM)
    wanted = safetensors.torch.load_file(whole.directory / "model" / "model.safetensors")
    for folder in ("exported", "run/model"):
        found = safetensors.torch.load_file(f"{folder}/model.safetensors")
        torch.testing.assert_close(found, wanted)
