"""The estimate of a run's memory, against worked numbers and what torch really keeps."""

import contextlib
from unittest import mock

import pytest
import torch
from llm_forests import make_batch
from llm_models import save_tiny, tiny_lm, tiny_model, word_tokenizer

import rl_train
from rl_core import UsageError
from rl_envs_llm import CausalLM
from rl_envs_llm._finetune.memory import Sizes, estimate

SIZES = Sizes(prompts=2, samples=3, prompt_tokens=20, new_tokens=9, sampled_rows=6, reference=False)
WEIGHTS = 2 * 12 * 32 + 32 + 2 * (32 * (32 + 16 + 16 + 32) + 3 * 32 * 48 + 2 * 32)  # the tiny Llama
LORA = 2 * (2 * (32 + 32) + 2 * (32 + 16) + 3 * (32 + 48))


@pytest.mark.parametrize(
    ("options", "reference", "wanted"),
    [
        ({}, False, 16 * WEIGHTS),
        ({}, True, 20 * WEIGHTS),
        ({"mixed_precision": True}, False, 18 * WEIGHTS),
        ({"lora_rank": 1}, True, 4 * WEIGHTS + 20 * LORA),
    ],
)
def test_weights_and_optimiser(options, reference, wanted):
    sizes = SIZES._replace(reference=reference)
    assert estimate(tiny_lm("llama", **options), sizes).state == wanted


@pytest.mark.parametrize("kind", ["llama", "sliding"])
def test_an_update_is_near_what_autograd_keeps(kind):
    lm = CausalLM(tiny_model(kind, num_hidden_layers=6), tokenizer=word_tokenizer())
    rows = [([2 + i] * 20, [5 + j] * 9, [True] * 9) for i in range(2) for j in range(3)]
    batch, kept = make_batch(rows), {}
    lm.get_dist(batch)  # the probe runs

    def note(x):
        kept[x.untyped_storage().data_ptr()] = x.untyped_storage()
        return x

    with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        lm.get_dist(batch).log_prob(batch["action"])
    weights = {x.data_ptr() for x in lm.parameters()}
    found = sum(x.nbytes() for place, x in kept.items() if place not in weights)
    assert estimate(lm, SIZES).update == pytest.approx(found, rel=0.35)


def machine_with(size):
    return mock.patch("rl_core._memory._installed_memory", return_value=(size, "this machine has"))


def test_a_run_says_what_it_needs_and_what_would_help(caplog, capsys):
    env = {"name": "prompts", "prompts": ["a b"], "reward": lambda completion: len(completion)}
    recipe = {"frames": 1, "env": env | {"max_new_tokens": 50}, "collector": {"samples": 64}}
    recipe["module"] = {"model": save_tiny("tiny", "llama")}
    rl_train.Trainer(recipe, out="fits").close()
    assert "Memory: up to about 0.1 GB; 0.0 for the weights" in "".join(capsys.readouterr())
    assert not caplog.text

    with machine_with(30e6), contextlib.closing(rl_train.Trainer(recipe, out="may not fit")):
        assert "these would help: module.shard" in caplog.text
        assert "module.token_budget, module.activation_checkpointing" in caplog.text
    with machine_with(15 * WEIGHTS), pytest.raises(UsageError, match=r"module\.lora_rank"):
        rl_train.Trainer(recipe, out="cannot fit")
