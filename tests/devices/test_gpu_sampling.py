"""Language models' CUDA graphs on a real GPU, against transformers on one chain at a time."""

import pytest
import torch
from device_recipes import merged, prepare
from llm_models import plain_log_prob, tiny_model, word_tokenizer
from runs import untimed
from torch.testing import assert_close

import rl_train
from rl_envs_llm import CausalLM, Sampler

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
PROMPTS, LIMITS = [[2, 3, 4], [2, 3, 4], [5], [6, 7], [2, 3, 4]], [20, 5, 9, 14, 20]


@pytest.fixture
def replays(monkeypatch):
    seen, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda x: (seen.append(id(x)), replay(x)))
    monkeypatch.setattr("rl_envs_llm._model.decoder._MOST_REPLAYS", 8)
    monkeypatch.setattr("rl_envs_llm._model.products._LEAST_WEIGHTS", 1)
    return seen


def check_sampling(model, tolerance=1e-4, **options):
    lm = CausalLM(model, tokenizer=word_tokenizer(), device="cuda", **options)
    lm.eos_token_ids = []
    sampler = Sampler(lm)
    for _ in range(2):
        calls = sampler.generate(PROMPTS, max_new_tokens=LIMITS, continued=True)
        with torch.no_grad(), torch.device("cuda"):
            plain = [plain_log_prob(lm.model, x.context, x.tokens) for x in calls]
            for weight in lm.model.parameters():
                weight.mul_(0.9)
        found = torch.tensor([x for call in calls for x in call.log_probs])
        assert_close(found, torch.cat(plain).float().cpu(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "llama, eager", "sliding", "soft-capped"])
def test_a_replay_gives_the_models_numbers(kind, replays):
    check_sampling(tiny_model(kind))
    assert len(replays) > 30


@pytest.mark.parametrize(
    "options", [{"mixed_precision": True}, {"lora_rank": 2, "dtype": "bfloat16"}], ids=str
)
def test_also_in_bfloat16(options, replays):
    check_sampling(
        tiny_model("llama").to(getattr(torch, options.get("dtype", "float"))), 0.2, **options
    )
    assert len(replays) > 30


@pytest.mark.parametrize("kind", ["hooked", "dynamic rope", "experts", "convolution"])
def test_other_models_are_called_plainly(kind, replays):
    if kind == "dynamic rope":
        rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
        model = tiny_model("llama", rope_parameters=rope)
    elif kind == "experts":
        sizes = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
        model = tiny_model("qwen3_moe", **sizes, experts_implementation="eager")
    else:
        model = tiny_model("llama" if kind == "hooked" else kind)
    if kind == "hooked":
        model.model.norm.register_forward_hook(lambda *_: None)
    check_sampling(model)
    assert not replays
    assert torch.rand(9, device="cuda").std() > 0


def test_a_thread_replays_while_the_learner_updates(replays):
    changes = {
        "device": "cuda",
        "frames": 600,
        "env": {"max_new_tokens": 24},
        "module": {"mixed_precision": True},
        "collector": {"max_staleness": 1},
        "learner": {"learning_rate": 1e-5},
    }
    rl_train.train(
        merged(prepare("language, grpo, lora") | {"module": {"model": "tiny"}}, changes),
        out="run",
        quiet=True,
    )
    assert replays
    assert max(row["log_prob_gap_max"] for row in untimed("run")) < 0.2
