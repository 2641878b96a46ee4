"""A model trains as transformers and PEFT would train it, however it was loaded."""

import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
import transformers
from llm_forests import make_batch, random_forest
from llm_models import plain_log_prob, save_tiny, tiny_model, word_tokenizer
from runs import rows

import rl_train
from rl_core import UsageError
from rl_envs_llm import CausalLM, Sampler, beam_search
from rl_envs_llm._model import loading

TOKENS = torch.tensor([[2, 3, 4, 5, 6]])
load = transformers.AutoModelForCausalLM.from_pretrained


def reward(completion_ids):
    return sum(completion_ids)


def train(module, out="run", **overrides):
    env = {"name": "prompts", "prompts": ["a b"], "reward": reward, "max_new_tokens": 2}
    recipe = {"updates": 3, "env": env, "module": module, "learner": {"learning_rate": 1e-2}}
    return rl_train.train(recipe, out=out, overrides=overrides, quiet=True)


def logits(model):
    return model(input_ids=TOKENS).logits.float().detach()


def test_a_model_that_was_loaded_in_bfloat16_trains_as_it_would_by_name():
    tiny_model("soft-capped").bfloat16().save_pretrained("tiny")  # Gemma's scale is a buffer
    word_tokenizer().save_pretrained("tiny")
    searched = load("tiny")
    beam_search(searched, "a", max_new_tokens=1)
    assert searched.dtype == torch.bfloat16
    for out, model in (("by name", "tiny"), ("loaded", searched)):
        train({"model": model}, out, **{"learner.learning_rate": 1e-5})
    found, wanted = (load(f"{out}/model").state_dict() for out in ("loaded", "by name"))
    torch.testing.assert_close(found, wanted, atol=0, rtol=0)


def quantized(bits):
    config = transformers.BitsAndBytesConfig(
        **{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    return load("base", quantization_config=config, device_map="cpu")


@pytest.fixture
def base():
    tiny_model(
        "llama, eager", hidden_size=128, intermediate_size=128, initializer_range=0.05
    ).save_pretrained("base")
    word_tokenizer().save_pretrained("base")


@pytest.mark.parametrize(("bits", "form"), [(4, "name"), (4, "loaded"), (8, "name")])
def test_qloras_gradient_is_pefts(base, bits, form):
    options = {"model": "base", f"load_in_{bits}bit": True}
    lm = CausalLM(**({"model": quantized(bits)} if form == "loaded" else options), lora_rank=4)
    config = peft.LoraConfig(
        r=4, lora_alpha=8, target_modules="all-linear", init_lora_weights=False
    )
    theirs = peft.get_peft_model(quantized(bits), config).train()
    peft.set_peft_model_state_dict(lm.model, peft.get_peft_model_state_dict(theirs))
    forest = random_forest(0)
    batch = make_batch(forest)
    lm(batch.copy())  # sampling comes first, with no gradient
    ours = lm.get_dist(batch).log_prob(batch["action"]).sum()
    wanted = sum(plain_log_prob(theirs, x, y)[acted].sum() for x, y, acted in forest)
    found, wanted = (
        torch.cat(
            [
                x.flatten()
                for x in torch.autograd.grad(
                    total, [x for x in model.parameters() if x.requires_grad]
                )
            ]
        )
        for total, model in ((ours, lm.model), (wanted, theirs))
    )
    assert lm.backbone.sharing == {"sampling": "packed", "training": "packed"}
    # With 8 bits the activations are rounded too, in a way that depends on the rest of the batch.
    assert (found - wanted).norm() < (1e-4 if bits == 4 else 0.05) * wanted.norm()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_run_resumes_and_saves_what_it_trained(base, bits):
    module = {"model": "base", f"load_in_{bits}bit": True, "lora_rank": 2}
    whole = train(module, "whole", **{"loss.kl_to_ref_coeff": 0.1})
    part = train(module, "part", **{"loss.kl_to_ref_coeff": 0.1, "updates": 1})
    rl_train.resume("part", overrides={"updates": 3}, quiet=True)
    assert [row["grad_norm"] for row in rows(part)] == [row["grad_norm"] for row in rows(whole)]
    saved = safetensors.torch.load_file(max(Path("whole").rglob("weights.safetensors")))
    assert all("lora_" in key or "value_head" in key for key in saved)

    trained = logits(whole.components["module"].model)
    learnt = (trained - logits(CausalLM(**module).model)).abs().max()
    assert learnt > 0.3
    again = CausalLM("whole/adapter", **{f"load_in_{bits}bit": True}).model
    for model in (load("whole/model"), again, rl_train.load_policy("whole").model):
        torch.testing.assert_close(logits(model), trained, atol=1e-4 if bits == 4 else 0.05, rtol=0)
    with pytest.raises(UsageError, match="trains only an adapter"):
        train(module | {"lora_rank": None}, "no adapter")


@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": ["embed_tokens", "lm_head"]}, {"trainable_token_indices": [12]}, {}],
)
def test_an_adapter_with_added_tokens_loads(options):
    model, tokenizer = load(Path(save_tiny("base", "llama")).resolve()), word_tokenizer()
    tokenizer.add_tokens(["k"])
    model.resize_token_embeddings(13, pad_to_multiple_of=1 if options else 8, mean_resizing=False)
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False, **options)
    model = peft.get_peft_model(model, config).eval()
    (
        model.save_pretrained("adapter", save_embedding_layers=True),
        tokenizer.save_pretrained("adapter"),
    )
    torch.testing.assert_close(logits(CausalLM("adapter").model), logits(model))
    run = train({"model": "adapter"}, updates=1)
    for saved in (load("run/model"), CausalLM("run/adapter").model):
        torch.testing.assert_close(
            logits(saved), logits(run.components["module"].model), atol=1e-4, rtol=0
        )


def test_a_lora_reward_model_is_loaded_once_in_its_own_dtype(monkeypatch):
    tiny_model("llama").bfloat16().save_pretrained("base"), word_tokenizer().save_pretrained("base")
    auto = transformers.AutoModelForSequenceClassification
    config = peft.LoraConfig(
        task_type="SEQ_CLS", target_modules=["q_proj"], init_lora_weights=False
    )
    judge = peft.get_peft_model(auto.from_pretrained(Path("base").resolve(), num_labels=1), config)
    judge.eval().save_pretrained("judge")
    loaded, load_model = [], loading.load_model
    monkeypatch.setattr(
        loading, "load_model", lambda *x, **y: loaded.append(load_model(*x, **y)) or loaded[-1]
    )

    def wanted(prompt_ids, completion_ids):
        return judge(torch.tensor([prompt_ids + [x for x in completion_ids if x]])).logits.item()

    overrides = {
        "env.reward": ["judge", wanted],
        "env.prompts": ["a b "],
        "eval_frames": 1,
        "updates": 1,
    }
    metrics = train({"model": "base"}, **overrides).metrics
    assert metrics["reward/judge"] == pytest.approx(metrics["reward/wanted"], abs=1e-6)
    assert "eval/reward/judge" in metrics
    assert [x.dtype for x in loaded if isinstance(x, peft.PeftModel)] == [torch.bfloat16]


def test_a_mixture_of_experts_is_balanced_as_by_transformers_even_with_no_advantage():
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True}
    model = tiny_model("mixtral", router_aux_loss_coef=0.3, **sizes)
    model.save_pretrained("moe"), word_tokenizer().save_pretrained("moe")
    seen = []

    def equal(prompt_ids, completion_ids):
        seen.append(prompt_ids + completion_ids)
        return 1

    metrics = train({"model": "moe"}, **{"env.reward": equal, "updates": 1}).metrics
    tokens = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, seen)], True, -1)
    wanted = 0.3 * model(tokens.clamp(min=0), attention_mask=tokens >= 0).aux_loss
    gradients = torch.autograd.grad(wanted, [*model.parameters()], materialize_grads=True)
    assert metrics["loss_router"] == pytest.approx(wanted.item(), rel=1e-5)
    assert metrics["grad_norm"] == pytest.approx(
        torch.nn.utils.get_total_norm(gradients).item(), rel=1e-3
    )


def test_with_mistral_common_a_mistral_model_has_its_format():
    data = Path(pytest.importorskip("mistral_common").__file__).with_name("data")
    tiny_model("sliding", vocab_size=2**17, hidden_size=8).save_pretrained("mistral")
    shutil.copy(data / "tekken_240911.json", "mistral/tekken.json")
    theirs, lm = transformers.AutoTokenizer.from_pretrained("mistral"), CausalLM("mistral")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    (call,) = Sampler(lm).generate([messages], max_new_tokens=1)
    assert call.context == theirs.apply_chat_template(messages, return_dict=False)
    assert lm.tokenizer.encode("Hi") == theirs.encode("Hi")
