"""The model that trains, the reference and the one that is saved are those that the user means."""

import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from llm_models import save_tiny, tiny_model, word_tokenizer
from runs import rows

import rl_train
from rl_core import UsageError
from rl_envs_llm import CausalLM
from rl_objectives import GRPOLoss

TOKENS = torch.tensor([[2, 3, 4, 5, 6]])


def reward(completion_ids):
    return sum(completion_ids)


def train(module, out="run", **overrides):
    env = {"name": "prompts", "prompts": ["a b", "c"], "reward": reward, "max_new_tokens": 2}
    env["holdout"] = 0
    recipe = {"frames": 200, "env": env, "module": module, "learner": {"learning_rate": 1e-2}}
    return rl_train.train(recipe, out=out, overrides=overrides, quiet=True)


def logits(model):
    return model(input_ids=TOKENS).logits.float().detach()


def load(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).eval()


def save_adapter(**options):
    """It has no tokenizer of its own, and it changes the logits."""
    base = load(Path(save_tiny("base", "llama")).resolve())
    options = {"r": 2, "target_modules": ["q_proj", "v_proj"], "lora_dropout": 0.5, **options}
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **options)).eval()
    model.save_pretrained("adapter")
    return logits(model)


@pytest.mark.parametrize("form", ["folder", "folder and lora_rank", "loaded", "dora"])
def test_an_adapter_goes_on_learning_and_is_its_own_reference(form, caplog):
    first = save_adapter(use_dora=form == "dora")
    assert (first - logits(load("base"))).abs().max() > 0.1
    module = {"model": "adapter", **({"lora_rank": 4} if "rank" in form else {})}
    if form == "loaded":
        module = {"model": peft.PeftModel.from_pretrained(load("base"), "adapter")}
    torch.testing.assert_close(logits(CausalLM(**module).model), first)
    assert ("its own r, 2" in caplog.text) == ("rank" in form)

    run = train(module, **{"loss.kl_to_ref_coeff": 0.01})
    assert rows(run)[0]["kl_to_ref"] < 1e-8 < 1e-4 < rows(run)[-1]["kl_to_ref"]
    trained = logits(run.components["module"].model)
    assert (trained - first).abs().max() > 0.1
    saved = [load("run/model"), peft.AutoPeftModelForCausalLM.from_pretrained("run/adapter")]
    for model in (*saved, rl_train.load_policy(run).model):
        torch.testing.assert_close(logits(model), trained, atol=1e-4, rtol=0)


@pytest.mark.parametrize("adapted", [["lm_head"], ["wte"], ["lm_head", "wte", "c_attn"]])
def test_lora_on_a_tied_head_or_embedding_is_saved_as_it_was_trained(adapted):
    run = train({"model": save_tiny("tiny"), "lora_rank": 2, "lora_modules": adapted})
    trained = logits(run.components["module"].model)
    assert (trained - logits(load("tiny"))).abs().max() > 0.1
    for model in (load("run/model"), CausalLM("run/adapter").model):
        torch.testing.assert_close(logits(model), trained, atol=1e-4, rtol=0)


def test_a_name_in_lora_modules_that_adapts_nothing_is_refused():
    model, options = tiny_model("llama"), {"tokenizer": word_tokenizer(), "lora_rank": 2}
    with pytest.raises(UsageError, match=r"'vproj'.*Did you mean 'v_proj'"):
        CausalLM(model, lora_modules=["q_proj", "vproj"], **options)
    corrected = CausalLM(model, lora_modules=["k_proj", "v_proj"], **options)
    trained = {name for name, x in corrected.model.named_parameters() if x.requires_grad}
    assert {name.split(".")[-4] for name in trained} == {"k_proj", "v_proj"}


def test_lora_modules_may_name_the_layers_that_transformers_fuses_into_experts(caplog):
    model = tiny_model("qwen3_moe", num_experts=2, num_experts_per_tok=1, moe_intermediate_size=8)
    names = ["q_proj", "gate_proj", "up_proj", "down_proj"]
    lm = CausalLM(model, tokenizer=word_tokenizer(), lora_rank=2, lora_modules=names)
    assert any("experts" in name for name, x in lm.named_parameters() if x.requires_grad)
    assert "lora_modules" not in caplog.text


def test_small_updates_to_a_bfloat16_model_reach_the_saved_one():
    module = {"model": save_tiny("tiny", "llama"), "lora_rank": 2, "dtype": "bfloat16"}
    run = train(module, **{"learner.learning_rate": 1e-5})
    before, after = load("tiny", dtype=torch.bfloat16), load("run/model")
    name = "model.layers.0.mlp.up_proj"
    change = after.get_submodule(name).weight - before.get_submodule(name).weight.float()
    layer = run.components["module"].model.get_base_model().get_submodule(name)
    assert (change != 0).float().mean() > 0.95
    torch.testing.assert_close(change, layer.get_delta_weight("default"), atol=1e-7, rtol=0)


def test_without_the_merged_model_a_runs_folder_stands_for_its_adapter():
    run = train({"model": save_tiny("tiny", "llama"), "lora_rank": 2, "save_merged": False})
    assert not Path("run/model").exists()
    run = rl_train.resume("run", frames=400, quiet=True)
    torch.testing.assert_close(
        logits(CausalLM("run").model), logits(run.components["module"].model)
    )


def test_what_cannot_be_trained_or_saved_is_refused():
    save_adapter()
    with pytest.raises(UsageError, match="adapter inside it"):
        CausalLM(load("adapter"), tokenizer="base")
    with pytest.raises(UsageError, match="needs an adapter"):
        CausalLM("base", save_merged=False)
    virtual = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(UsageError, match="virtual tokens"):
        CausalLM(peft.get_peft_model(tiny_model(), virtual), tokenizer=word_tokenizer())
    Path("adapter/adapter_model.safetensors").rename("adapter/adapter_model.bin")
    with pytest.raises(UsageError, match="only from safetensors"):
        CausalLM("adapter")
    Path("adapter/adapter_model.bin").rename("adapter/adapter_model.safetensors")
    Path("base").rename("moved")
    with pytest.raises(UsageError, match=r"cannot load .*base"):
        CausalLM("adapter")


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}], ids=["whole", "lora"])
def test_mixed_precision_computes_in_bfloat16_and_keeps_small_updates(lora):
    model, seen = load(save_tiny("tiny", "llama")), set()
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, __, x: seen.add(x.dtype))
    module = {"model": model, "mixed_precision": True, "activation_checkpointing": True, **lora}
    overrides = {"learner.learning_rate": 1e-5, "loss.kl_to_ref_coeff": 0.1, "frames": 250}
    run = train({**module, "token_budget": 8}, **overrides)
    seen.clear()  # of the probe, which runs in float32
    next(iter(run.components["collector"]))
    assert seen == {torch.bfloat16}
    assert all(0 <= x["log_prob_gap"] <= x["log_prob_gap_max"] < 0.2 for x in rows(run))
    before, after = (load(x).model.layers[0].mlp.up_proj.weight for x in ("tiny", "run/model"))
    assert (before != after).float().mean() > 0.95
    torch.testing.assert_close(logits(load("run/model")), logits(run.components["module"].model))
    with pytest.raises(UsageError, match="keeps float32 weights"):
        CausalLM("tiny", dtype="bfloat16", mixed_precision=True)


def test_slips_that_would_change_what_trains_are_named(caplog):
    class Variant(GRPOLoss):
        def __init__(self, actor_network):
            super().__init__(actor_network)

    lora = {"model": save_tiny("base", "llama"), "lora_rank": 2}
    train(lora | {"lora_modules": ["q_proj"]}, "warm", frames=1)
    assert not caplog.records
    train({"model": "warm"}, "whole", frames=1, loss=Variant)
    for said in ("all of whose weights", "take loss.entropy_coeff"):
        assert caplog.text.count(said) == 1
    with pytest.raises(UsageError, match=r"module\.lora_alpha = None, not 64"):
        train(lora | {"lora_modules": ["q_proj"], "lora_alpha": 64}, init_from="warm")
    with pytest.raises(UsageError, match=r"It belongs in \[collector\], as samples"):
        train(lora, **{"env.num_generations": 2})


@pytest.mark.parametrize(
    "first", [{}, {"lora_rank": 2, "save_merged": False}], ids=["whole", "lora"]
)
def test_resuming_a_run_leaves_one_that_began_from_it_alone(first):
    train({"model": save_tiny("base", "llama"), **first}, "first", frames=1)
    train({"model": "first", "lora_rank": 2, "save_merged": False}, "second", frames=1)

    def second(out):
        adapter = peft.AutoPeftModelForCausalLM.from_pretrained("second/adapter").eval()
        return logits(adapter), logits(load(rl_train.export("second", out)))

    before, start = second("before"), logits(rl_train.load_policy("first").model)
    rl_train.resume("first", frames=400, quiet=True)
    assert (logits(rl_train.load_policy("first").model) - start).abs().max() > 0.01
    torch.testing.assert_close(second("after"), before, atol=0, rtol=0)
    shutil.rmtree("first")
    torch.testing.assert_close(second("without"), before, atol=0, rtol=0)
