"""A language model that FSDP2 splits over ranks on loopback, against one process."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import sharded_ranks as ranks
import torch
import transformers
from faults import until
from launching import finish, kill_rank_one, torchrun
from llm_models import save_tiny, tiny_model, word_tokenizer
from runs import checkpoints, rows, untimed
from thorough import THOROUGH
from torch.distributed.fsdp import FSDPModule
from torch.testing import assert_close

import rl_train
from rl_core import UsageError
from rl_envs_llm import CausalLM

needs_fsdp = pytest.mark.skipif(not hasattr(FSDPModule, "reset_iter_state"), reason="torch < 2.13")


def saved_state(run):
    with rl_train.Trainer.resume(shutil.copytree(run, f"{run} copy"), frames=10**4) as trainer:
        return ranks.state_of(trainer)


def check_steps(found):
    for name in ranks.STEPS:
        weights, metrics = ranks.two_steps(name, [0, 1])
        assert metrics["grad_norm"] > 0.01
        for own in found:
            assert_close(own[name][0], weights, atol=2e-6, rtol=1e-5, msg=f"{name}: {{}}".format)
            for key in ("loss_objective", "grad_norm", "entropy"):
                assert own[name][1][key] == pytest.approx(metrics[key], 1e-4), name


def check_saved_models(found):
    load = transformers.AutoModelForCausalLM.from_pretrained
    for name, options in ranks.MIXES.items():
        trained, refusal = found[0]["run", name]
        assert "its run is over" in refusal
        first = rows(name)[0]
        assert first["kl_to_ref"] < 1e-6 < rows(name)[-1]["kl_to_ref"], name
        assert "eval/return_mean" in rows(name)[-1]
        rounds = "mixed" in name or "bfloat16" in name
        assert first["log_prob_gap_max"] < (0.2 if rounds else 1e-4)
        saved = [load(f"{name}/model", dtype=torch.float32), rl_train.load_policy(name).model]
        saved.append(load(rl_train.export(name, f"{name}/exported"), dtype=torch.float32))
        if "adapter" in name:
            saved.append(peft.AutoPeftModelForCausalLM.from_pretrained(f"{name}/adapter"))
        learnt = (ranks.answer(CausalLM(options.get("model", "llama"))) - trained).abs().max()
        assert learnt > 0.1, name
        for model in saved:
            answer = ranks.answer(CausalLM(model, tokenizer=word_tokenizer()))
            assert_close(answer, trained, atol=float(learnt) / 5 if rounds else 1e-4, rtol=0)
        assert_close(saved[0].state_dict(), saved[2].state_dict(), atol=1e-6, rtol=0)


def check_other_numbers_of_ranks():
    names = [f"{name} 2" for name in ranks.RESUMED]
    for name, (module, more) in ranks.RESUMED.items():
        assert untimed(f"{name} 1") == untimed(f"{name} 2")
        assert_close(saved_state(f"{name} 1"), saved_state(f"{name} 2"), atol=0, rtol=0)
        names.append(f"{name} alone")
        rl_train.train(ranks.recipe(**module) | more, out=names[-1], quiet=True)
        shutil.rmtree(f"{name} 2 copy")
    if THOROUGH:
        wanted = {name: saved_state(name) for name in names}
        finish(torchrun(ranks.__file__, *names, ranks=3))
        assert_close(torch.load("resumed 2.pt"), wanted, atol=0, rtol=0)
    for name in names:
        assert rl_train.resume(name, frames=rows(name)[-1]["frames"] + 1, quiet=True).metrics


@needs_fsdp
def test_sharded_ranks_agree_with_one_process(caplog, monkeypatch):
    """One test, since starting the ranks takes long."""
    ranks.save_models()
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "500000")  # so that what is freed is not counted
    finish(torchrun(ranks.__file__))
    found = [torch.load(f"found {rank}.pt", weights_only=False) for rank in range(2)]
    for held, weights, to_load in (own["holdings"] for own in found):
        assert 0.5 <= held / (4 * weights) < 0.51
        assert 0.3 < to_load / weights < 0.75
    check_steps(found)
    check_saved_models(found)
    check_other_numbers_of_ranks()
    assert found[0]["evaluated"] == rl_train.evaluate("whole")
    assert all("rank 1 does not see" in own["apart"] for own in found)

    last = checkpoints("narrow 1")[-1]
    assert json.loads((last / "checkpoint.json").read_text())["format"] == 4
    assert {x.suffix for x in last.glob("*/*")} == {".safetensors"}
    max(last.glob("weights/*")).unlink()
    with pytest.raises(UsageError, match="that is whole"):
        rl_train.evaluate("narrow 1", checkpoint=int(last.name))
    assert "shard-00002" in caplog.text


@needs_fsdp
@pytest.mark.thorough
def test_killing_a_rank_loses_nothing():
    save_tiny("llama", "llama")
    Path("recipe.toml").write_text(
        """
        frames = 100_000
        checkpoint_frames = 1
        module = { model = "llama", shard = true }
        learner = { learning_rate = 0.01 }
        [env]
        name = "prompts"
        prompts = ["a b", "c"]
        environment = "sharded_ranks:Wordy"
        max_new_tokens = 2
        max_turns = 2
        """
    )
    process = torchrun("-m", "rl_core", "train", "recipe.toml", "--out=run")
    until(lambda: len(list(Path("run/checkpoints").glob("0*"))) > 1, 200)
    assert "error: another rank has stopped" in kill_rank_one(process)

    before = [x for x in untimed("run") if x["frames"] <= int(checkpoints("run")[-1].name)]
    goal = before[-1]["frames"] + 1
    assert "Trained for" in finish(torchrun("-m", "rl_core", "resume", "run", f"--frames={goal}"))
    assert untimed("run")[:-1] == before
    assert before[-1]["return_mean"] > before[0]["return_mean"]
    assert Path("run/model/model.safetensors").exists()


def test_a_loaded_model_is_refused():
    with pytest.raises(UsageError, match="name or folder"):
        CausalLM(tiny_model(), tokenizer=word_tokenizer(), shard=True)
