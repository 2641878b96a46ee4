"""Supervised fine-tuning, against transformers' own loss."""

import json
from pathlib import Path

import pytest
import torch
from llm_models import language_model, save_tiny, tiny_lm, tiny_model
from runs import rows

import rl_train
from rl_core import UsageError
from rl_envs_llm._finetune.collector import DemonstrationCollector
from rl_envs_llm._finetune.demonstrations import DemonstrationEnv
from rl_objectives import SFTLoss

PAIRS = [("a b c", "d e"), ("a b c", "d f"), ("a b", "g"), ("j", "i h g")]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "2 + 3?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "5"},
    {"role": "assistant", "content": "Five."},
    {"role": "user", "content": "Thanks."},
    {"role": "assistant", "content": "Any time."},
]


def collect(lm, prompts, **options):
    options = {"num_envs": len(prompts), "holdout": 0, "max_new_tokens": 1, **options}
    collector = DemonstrationCollector(DemonstrationEnv(lm, prompts=prompts, **options), lm)
    return next(iter(collector)), collector


def plain_loss(model, tokenizer):
    total = count = 0
    for prompt, completion in PAIRS:
        start, end = tokenizer.encode(prompt), [*tokenizer.encode(completion), 0]
        labels = torch.tensor([[-100] * len(start) + end])
        total += model(torch.tensor([start + end]), labels=labels).loss * len(end)
        count += len(end)
    return total / count


def test_loss_and_gradient_are_transformers_with_each_prefix_computed_once():
    lm = tiny_lm("llama")
    batch, collector = collect(lm, [{"prompt": x, "completion": y} for x, y in PAIRS])
    ours, wanted = SFTLoss(lm)(batch)["loss_objective"], plain_loss(lm.model, lm.tokenizer)
    torch.testing.assert_close(ours, wanted)
    weights = list(lm.model.parameters())
    found, wanted = (torch.autograd.grad(x, weights) for x in (ours, wanted))
    torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0)
    assert collector.metrics == {"tokens_distinct": 11, "tokens_computed": 11}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [*CONVERSATION, {"role": "user", "content": "Bye."}]},
        {"prompt": CONVERSATION[:2], "completion": CONVERSATION[2:]},
    ],
)
def test_a_conversation_is_the_templates_text_and_only_the_models_turns_are_learnt(row):
    lm = language_model("qwen2_5.jinja")
    batch, _ = collect(lm, [row])
    whole = lm.tokenizer.apply_chat_template(CONVERSATION, tokenize=False).rstrip()
    assert lm.tokenizer.decode([*batch["observation"][0], *batch["action"][0]]) == whole
    call = f"<tool_call>\n{json.dumps(CALL['function'])}\n</tool_call>"
    said = lm.tokenizer.decode(batch["action"][batch["acted"][..., 0]])
    assert said == f"{call}<|im_end|>Five.<|im_end|>Any time.<|im_end|>"


def test_a_recipe_learns_resumes_evaluates_and_starts_rl(cli, caplog):
    table = "".join(f"{x},{y}\n" for x, y in PAIRS)
    Path("data.csv").write_text(f"prompt,completion\n{table}")
    env = {"name": "demonstrations", "prompts": "data.csv", "holdout": 0, "max_new_tokens": 4}
    module = {"model": save_tiny("tiny", "llama")}
    recipe = {"frames": 600, "env": env, "module": module, "learner": {"learning_rate": 5e-3}}
    whole = rl_train.train(recipe, out="whole", quiet=True)
    first = plain_loss(tiny_model("llama"), whole.components["module"].tokenizer).item()
    assert rows(whole)[0]["loss_objective"] == pytest.approx(first, abs=1e-5)
    assert "return_mean" not in whole.metrics
    assert "ignores this batch's rewards" not in caplog.text
    rl_train.train(recipe | {"frames": 100}, out="part", quiet=True)
    shown = cli("resume", "part", "--frames", 600).err
    assert "Memory: up to about" in shown
    assert "frames/s | loss 0." in shown
    result = rl_train.evaluate("part")
    assert result == rl_train.evaluate("whole")
    # Only the choice between "e" and "f" is left, in two of twelve tokens.
    assert result == {"loss": pytest.approx(2 * 0.693 / 12, abs=0.04), "episodes": 4}
    assert "Loss in training" in rl_train.report("part", "report.html").read_text()

    env = {"name": "prompts", "prompts": ["j"], "reward": lambda completion: completion == "i h g"}
    recipe = {"frames": 1, "env": env | {"max_new_tokens": 4}, "module": {"model": "part"}}
    assert rl_train.train(recipe, quiet=True).metrics["return_mean"] > 0.7


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "a"}, "row 0 of the prompts has no 'completion'"),
        ({"messages": CONVERSATION[:2]}, "no assistant's message"),
        ({"prompt": "a", "completion": CONVERSATION[3:]}, "must start with an assistant's"),
        ({"prompt": "a", "completion": [CONVERSATION[4]] * 2}, "need a chat template"),
        ({"prompt": "a", "completion": [CONVERSATION[2]]}, "tool calls.*needs a chat template"),
        ({"prompt": "a", "completion": "b <eos> c"}, "goes on after an end of turn"),
        ({"prompt": "a", "completion": "b " * 70}, "context or max_length of 64.*with 72"),
    ],
)
def test_mistakes_are_named(row, message):
    with pytest.raises(UsageError, match=message):
        collect(tiny_lm(), [row])
