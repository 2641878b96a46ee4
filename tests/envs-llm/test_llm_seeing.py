"""What the user sees of a run: metrics, samples, the report, and evaluation."""

import itertools
import json
import math
from pathlib import Path

import pytest
from llm_models import plain_log_probs, save_tiny, tiny_lm, tiny_model

import rl_train
from rl_core import UsageError
from rl_envs_llm import CompletionCollector, PromptEnv
from rl_envs_llm._finetune.summary import pass_at_k

SEEN = []


def says_d(prompt, completion):
    SEEN.append(prompt)
    return completion == "d"


def train(**env):
    env = {"name": "prompts", "prompts": ["a"], "reward": says_d, "max_new_tokens": 1, **env}
    recipe = {"frames": 64, "env": env, "module": {"model": save_tiny("tiny")}}
    return rl_train.train(recipe, out="run", overrides={"learner.learning_rate": 0}, quiet=True)


@pytest.mark.parametrize("count", [2, 300])
def test_evaluation_plays_each_prompt_once_unless_told_how_many(count):
    prompts = [" ".join(x) for x in itertools.product("abcdefg", repeat=3)][:count]
    train(eval_prompts=prompts)
    SEEN.clear()
    assert rl_train.evaluate("run")["episodes"] == count
    assert sorted(SEEN) == prompts
    assert rl_train.evaluate("run", episodes=7)["episodes"] == 7


def test_pass_at_k_is_the_share_of_subsets_that_hold_a_pass():
    groups = [[0, 1, 0, 0, 0.5, 2], [0] * 6, [1] * 6]
    found = pass_at_k(groups, 6, 1.0)
    assert list(found) == ["pass@1", "pass@2", "pass@4", "pass@6"]
    for k in (1, 2, 4, 6):
        passes = [max(x) >= 1 for group in groups for x in itertools.combinations(group, k)]
        assert found[f"pass@{k}"] == pytest.approx(sum(passes) / len(passes))


def test_weights_that_add_up_to_one_pass():
    assert pass_at_k([[0.7 + 0.2 + 0.1, 0.999]], 2, 1.0) == {"pass@1": 0.5, "pass@2": 1}


def test_the_command_reports_the_models_chance_of_passing(cli):
    train()
    result = json.loads(cli("eval", "run", "--samples", 4, "--episodes", 500, "--json").out)
    chance = plain_log_probs(tiny_model(), [2], [0])[0, 5].exp().item()
    assert result["episodes"] == 2000
    assert result["pass@1"] == pytest.approx(result["return_mean"])
    for k in (1, 4):
        wanted = 1 - (1 - chance) ** k
        assert result[f"pass@{k}"] == pytest.approx(wanted, abs=4 * math.sqrt(wanted / 500))


def test_other_runs_have_no_pass_at_k():
    run = rl_train.train("cartpole-ppo", overrides={"frames": 1}, quiet=True)
    with pytest.raises(UsageError, match="pass@k"):
        rl_train.evaluate(run, samples=2)


def test_an_env_that_overrides_step_is_still_evaluated_through_it():
    class Generous(PromptEnv):
        def step(self, td):
            td = super().step(td)
            return td.set(("next", "reward"), td["next", "reward"] + 5)

    assert rl_train.evaluate(train(name=Generous), episodes=2)["return_mean"] >= 5


def test_a_hook_that_training_would_not_call_is_warned_of(caplog):
    lm = tiny_lm()
    env = PromptEnv(lm, prompts=["a"], reward=lambda completion: 0, max_new_tokens=5)
    CompletionCollector(env, lm)
    assert not caplog.records
    lm.register_forward_hook(lambda *_: None)
    CompletionCollector(env, lm)
    assert "A hook on CausalLM does not act in training" in caplog.text


def test_the_shares_of_equal_groups_and_of_cut_completions():
    lm = tiny_lm()
    scores = [1, 1, 0, 1, 0, 0, 2, 2]
    env = PromptEnv(lm, prompts=["a"], reward=lambda completions: scores, max_new_tokens=5)
    collector = CompletionCollector(env, lm, samples=2)
    batch = next(iter(collector))
    assert collector.metrics["equal_groups_fraction"] == 0.75
    ended = (batch["action"][batch["mask"][..., 0]] == 0).sum()
    assert collector.metrics["cut_fraction"] == 1 - ended / 8


def test_samples_reach_the_folder_and_the_report_as_text(cli):
    train(reward=lambda completion_ids: completion_ids[0])
    samples = [json.loads(x) for x in Path("run/samples.jsonl").read_text().splitlines()]
    assert [x["frames"] for x in samples] == [32, 32, 64, 64]
    assert samples[0]["reward"] > samples[1]["reward"]
    assert samples[0]["completion"] == "..abcdefghij"[int(samples[0]["reward"])]
    with Path("run/samples.jsonl").open("a") as file:
        print(json.dumps({"frames": 64, "completion": "<script>x</script>"}), file=file)
    page = rl_train.report("run", "report.html").read_text()
    assert "&lt;script&gt;x" in page
    assert "<script>" not in page
    assert "equal_groups_fraction" in page
