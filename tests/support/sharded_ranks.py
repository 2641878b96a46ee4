"""What the ranks of a sharded language model do under torchrun. Each saves what it found."""

import os
import sys
from pathlib import Path
from unittest import mock

import psutil
import torch
from llm_forests import make_batch, random_forest
from llm_models import tiny_model, word_tokenizer
from tensordict import TensorDict
from thorough import few

import rl_train
from rl_core import UpdateStep, UsageError, distributed
from rl_envs_llm import CausalLM
from rl_objectives import ClipPPOLoss, GRPOLoss

EXPERTS = {"num_experts": 8, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "head_dim": 8}
STEPS = {  # the module's options, and the update's
    "tied head": ({"model": "gpt2"}, {}),
    "budget, checkpoints": ({"token_budget": 9, "activation_checkpointing": True}, {}),
    "soft-capped, in chunks": ({"model": "soft-capped", "token_budget": 4}, {}),
    "recurrent": ({"model": "recurrent"}, {}),
    "experts": ({"model": "qwen3_moe", "router_aux_loss_coef": 0}, {}),
    "balanced experts": ({"model": "qwen3_moe", "router_aux_loss_coef": 1}, {"idle": 1}),
    "files in bfloat16": ({"model": "halved"}, {}),
    "unshared, micro-batches": ({"share_prompts": False}, {"micro_batch_size": 40}),
    "adapter": ({"lora_rank": 1, "token_budget": 9}, {}),
    "adapter on the head": ({"lora_rank": 2, "lora_modules": ["lm_head"], "token_budget": 9}, {}),
    "one rank is idle": ({}, {"idle": 1}),
    "critic, torch.optim": ({}, {"critic": True}),
    "a collective in the loss": ({}, {"pooling": True}),
}
MIXES = {
    "whole": {},
    "mixed": {"mixed_precision": True, "activation_checkpointing": True},
    "bfloat16": {"dtype": "bfloat16"},
    "adapter": {"lora_rank": 2},
    "adapter, mixed": {"lora_rank": 2, "mixed_precision": True},
    "adapter, bfloat16": {"lora_rank": 2, "dtype": "bfloat16", "model": "halved"},
    "from an adapter": {"model": "adapter/adapter"},
}
RESUMED = {
    "tied": ({"model": "gpt2"}, {}),
    "narrow": ({"lora_rank": 2}, {}),  # three ranks leave one with empty shards
    "adamw": ({}, {"loss": {"name": "ppo-clip"}, "optimizer": {"name": "torch.optim:AdamW"}}),
}
MIXES, RESUMED = few(MIXES, "whole", "adapter, mixed"), few(RESUMED, "narrow")
STEPS = few(STEPS, "tied head", "budget, checkpoints", "experts", "adapter", "one rank is idle")
QUESTION = make_batch([([2, 3], [4, 5, 6], [True] * 3)])


def save_models():
    models = {kind: tiny_model(kind) for kind in ("gpt2", "llama", "soft-capped", "recurrent")}
    models["qwen3_moe"] = tiny_model("qwen3_moe", **EXPERTS)
    models["halved"] = tiny_model("soft-capped").bfloat16()  # its embedding's scale is a buffer
    large = {"hidden_size": 256, "intermediate_size": 2048, "num_hidden_layers": 8}
    models["large"] = tiny_model("llama", initializer_range=0.02, **large).bfloat16()
    for name, model in models.items():
        model.save_pretrained(name)
        word_tokenizer().save_pretrained(name)


def batch(rank):
    """Each rank's has another number of rows, forks and passes."""
    td = make_batch(random_forest(rank, count=5 + 6 * rank))
    noise = torch.randn(2, *td["acted"].shape, generator=torch.Generator().manual_seed(rank))
    real = torch.arange(noise.shape[2]) < td["completion_length"].unsqueeze(1)
    entries = {"advantage": noise[0], "value_target": noise[1], "mask": real.unsqueeze(-1)}
    entries |= {"action_log_prob": torch.full(real.shape, -2.5), "group_id": torch.arange(len(td))}
    return td.update(entries)


def as_one(batches):
    """With the prompts padded on the left, and the steps on the right."""

    def joined(key):
        parts = [x[key] for x in batches]
        if parts[0].ndim == 1:
            return torch.cat(parts)
        width = max(x.shape[1] for x in parts)
        fills = [x.new_zeros(len(x), width - x.shape[1], *x.shape[2:]) for x in parts]
        left = key in ("observation", "attention_mask")
        pairs = zip(fills, parts, strict=True)
        return torch.cat([torch.cat(pair if left else pair[::-1], 1) for pair in pairs])

    return TensorDict({key: joined(key) for key in dict(batches[0])}, [sum(map(len, batches))])


class Pooling(GRPOLoss):
    def forward(self, td):
        out = super().forward(td)
        distributed.all_gather(None)
        return out


def two_steps(name, ranks):
    """The weights after them, and their metrics. One process is given all of `ranks`' batches."""
    options, update = STEPS[name]
    torch.manual_seed(0)
    lm = CausalLM(**{"model": "llama", "shard": True, **options})
    assert not {*lm.backbone.sharing.values()} & {"chains", None}, name
    if update.get("critic"):
        loss = ClipPPOLoss(lm, lm, normalize_advantage=False)
        optimizer = rl_train.TorchOptimizer(torch.optim.SGD(loss.parameters(), 0.1, momentum=0.9))
    else:
        loss = (Pooling if update.get("pooling") else GRPOLoss)(lm)
        optimizer = rl_train.Adam(loss.parameters(), 0.01, eps=0.01)
    step = UpdateStep(loss, optimizer, micro_batch_size=update.get("micro_batch_size"))
    batches = [batch(rank) for rank in ranks if rank != update.get("idle")]
    for _ in range(2):
        step(as_one(batches) if batches else None)
    metrics, shards = step.end_batch(), lm.backbone.shards
    weights = (shards.whole() if shards else lm.model).state_dict()
    distributed.all_gather(None)
    lm.close()
    return weights | lm.value_head.state_dict(), metrics


class Wordy:
    """The more a's it has heard, the more turns it gives."""

    def reset(self):
        self.left = 1

    def step(self, text):
        self.left += text.count("a") - 1
        return " b c" * self.left, text.count("a"), self.left <= 0


def recipe(**module):
    prompts = ["a b", "c", "d e f g h", "i"]
    env = {"name": "prompts", "prompts": prompts, "environment": "sharded_ranks:Wordy"}
    return {
        "frames": 150,
        "eval_frames": 1,
        "eval_episodes": 2,
        "env": env | {"num_envs": 2, "max_new_tokens": 3, "max_turns": 3, "holdout": 0.0},
        "module": {"model": "llama", "shard": True, **module},
        "collector": {"samples": 4},
        "loss": {"kl_to_ref_coeff": 0.1},
        "learner": {"learning_rate": 0.01},
    }


@torch.no_grad()
def answer(lm):
    """The log-probability of every token at each step."""
    dist = lm.get_dist(QUESTION)
    return torch.cat([dist.log_prob(torch.full((1, 3), x)) for x in range(lm.vocab_size)])


def trained(name, recipe):
    """Rank 0 alone asks the model, and asks its state, while the others go on."""
    with rl_train.Trainer(recipe, out=name, quiet=True) as trainer:
        while not trainer.done:
            trainer.step()
        lm = trainer.run.components["module"]
        found = None if distributed.rank() else (answer(lm), lm.state_dict(), answer(lm))[2]
    return found, refusal(lambda: answer(lm))


def anonymous_bytes():
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def holdings():
    """The bytes of its weights, gradients and moments; and the most that loading took."""
    before, during = anonymous_bytes(), []

    def measuring(*args, **options):
        during.append(anonymous_bytes())
        torch.distributed.fsdp.fully_shard(*args, **options)
        during.append(anonymous_bytes())

    with mock.patch("rl_envs_llm._model.sharding.fully_shard", measuring):
        lm = CausalLM("large", shard=True)
    optimizer = rl_train.Adam(lm.model.parameters(), 0.01)
    optimizer.backward(GRPOLoss(lm)(batch(0)))
    distributed.all_gather(None)
    tensors = [y for x in lm.model.parameters() for y in (x, x.grad)]
    optimizer.step()
    tensors += [x for pair in optimizer.state_dict()["moments"].values() for x in pair]
    lm.close()
    storages = [x.to_local().untyped_storage() for x in tensors]
    held = sum({x.data_ptr(): x.nbytes() for x in storages}.values())
    sizes = [4 * x.numel() for x in lm.model.parameters()]
    return held, sum(sizes), max(during) - before


def state_of(trainer):
    """The weights and the optimiser's state, whole."""

    def whole(x):
        if isinstance(x, dict | list | tuple):
            return {k: whole(y) for k, y in (x.items() if isinstance(x, dict) else enumerate(x))}
        return x.full_tensor() if distributed.is_sharded(x) else x.clone()

    parts = trainer.run.components
    state = parts["learner"].optimizers[()].state_dict()
    state = state["torch"]["state"] if "torch" in state else state
    return whole([parts["module"].state_dict(), state])


def refusal(work):
    try:
        work()
    except UsageError as error:
        return str(error)
    return ""


def main():
    rank, found = int(os.environ["RANK"]), {}
    torch.distributed.init_process_group("gloo")
    if sys.argv[1:]:  # on another number of ranks
        for name in sys.argv[1:]:
            with rl_train.Trainer.resume(name, frames=10**4, quiet=True) as trainer:
                found[name] = state_of(trainer)
                trainer.step()
        torch.save(found, f"resumed {rank}.pt")
        return
    for name in STEPS:
        found[name] = two_steps(name, [rank])
    found["holdings"] = holdings()
    for name, options in MIXES.items():
        found["run", name] = trained(name, recipe(**options))
    for name, (module, more) in RESUMED.items():
        exact = recipe(**module) | more
        exact["env"]["lockstep"] = True  # or the rounding depends on the threads' timing
        rl_train.train(exact | {"frames": 1}, out=f"{name} 1", quiet=True)
        rl_train.resume(f"{name} 1", frames=200, quiet=True)
        rl_train.train(exact | {"frames": 200}, out=f"{name} 2", quiet=True)
    found["evaluated"] = None if rank else rl_train.evaluate("whole")
    Path("elsewhere").mkdir(exist_ok=True)
    model = str(Path("llama").resolve())
    os.chdir("elsewhere" if rank else ".")
    found["apart"] = refusal(lambda: rl_train.train(recipe(model=model), out="apart", quiet=True))
    torch.save(found, Path(model).with_name(f"found {rank}.pt"))


if __name__ == "__main__":
    main()
