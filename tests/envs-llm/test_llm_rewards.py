"""Rewards as TRL's users write them."""

import asyncio
import functools
import json
import shutil
import sys

import pytest
import torch
import transformers
from llm_models import save_tiny, tiny_lm, tiny_model, word_tokenizer

import rl_core
import rl_train
from rl_core import UsageError
from rl_envs_llm import CausalLM, CompletionCollector, PromptEnv
from rl_envs_llm._chains.token_chains import unpad
from rl_objectives import GroupRelativeEstimator, GRPOLoss

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
TEMPLATE = "{% for m in messages %}h {{ m.content }} {% endfor %}"


def collect(reward, lm=None, prompts=("a", "b c"), collector=None, **options):
    lm = lm or tiny_lm()
    sizes = {"num_envs": len(prompts), "max_new_tokens": 6, "holdout": 0}
    env = PromptEnv(lm, prompts=list(prompts), reward=reward, **sizes, **options)
    collector = CompletionCollector(env, lm, samples=8, **(collector or {}))
    batch = next(iter(collector))
    return batch, batch["next", "reward"].sum((1, 2)), collector.metrics


def test_several_are_weighted_and_logged_and_none_does_not_apply():
    def length(completion_ids):
        return len(completion_ids)

    async def only_a(prompts, completions, log_metric, **kwargs):
        log_metric("calls", len(prompts))
        await asyncio.sleep(0)
        return [10 if prompt == "a" else None for prompt in prompts]

    async def one(completion):
        return 1

    rewards = [length, only_a, one, functools.partial(one)]
    batch, returns, metrics = collect(rewards, reward_weights=[0.5, 2, -1, 0])
    is_a = batch["attention_mask"].sum(1) == 1
    torch.testing.assert_close(returns, 0.5 * batch["completion_length"] + 20 * is_a - 1)
    assert metrics["reward/length"] == batch["completion_length"].double().mean()
    assert [metrics[x] for x in ("reward/only_a", "reward/one_2", "log/calls")] == [10, 1, 16]


def test_an_episode_that_no_reward_applies_to_is_left_out_of_its_group():
    scores = [None, 1, 3, None, None, None, None, None]
    batch, _, metrics = collect(lambda completions: scores * 2)
    advantage = GroupRelativeEstimator(divide_by_std=False)(batch)["advantage"][:, 0, 0]
    assert advantage.tolist() == [0, -1, 1, 0, 0, 0, 0, 0] * 2
    assert batch["mask"].flatten(1).any(1).tolist() == [x is not None for x in scores] * 2
    assert (metrics["reward/lambda"], metrics["equal_groups_fraction"]) == (2, 0)


def test_completion_ids_with_kwargs_may_be_a_batchs_or_one_samples():
    def of_a_batch(completion_ids, **kwargs):
        return [len(ids) for ids in completion_ids]

    def of_one(completion_ids, **columns):
        return len(completion_ids)

    def of_one_that_fails_on_a_batch(completion_ids, **columns):
        return sum(x >= 0 for x in completion_ids)

    for reward in (of_a_batch, of_one, of_one_that_fails_on_a_batch):
        batch, returns, _ = collect(reward)
        assert (returns == batch["completion_length"]).all()
    with pytest.raises(UsageError, match=r"raised KeyError.*row"):
        collect(lambda completion_ids, **kwargs: kwargs["absent"])


def test_a_column_with_kwargs_may_be_too_and_a_dict_gives_its_score():
    def as_in_trl(answer, **kwargs):
        return [len(ids) * x for ids, x in zip(kwargs["completion_ids"], answer, strict=True)]

    def as_in_verl(answer, **columns):
        return {"score": len(columns["completion_ids"]) * answer, "sure": True, "why": "So."}

    for reward in (as_in_trl, as_in_verl):
        batch, returns, metrics = collect(reward, prompts=[{"prompt": "a", "answer": 3}])
        assert (returns == 3 * batch["completion_length"]).all()
    assert metrics["reward/as_in_verl/sure"] == 1
    with pytest.raises(UsageError, match="a dict with one as 'score'"):
        collect(lambda: {"reward": 1})


def test_the_prompts_column_is_passed_under_its_own_name():
    rows = [{"question": "a"}, {"question": "b c"}]
    batch, returns, _ = collect(
        lambda completion, question: len(question.split()), prompts=rows, prompt_column="question"
    )
    assert (returns == batch["attention_mask"].sum(1)).all()


def test_trls_own_rewards_work_unchanged():
    from trl import rewards

    lm = CausalLM(tiny_model(), tokenizer=word_tokenizer(TEMPLATE))
    functions = [
        rewards.think_format_reward,
        rewards.get_soft_overlong_punishment(max_completion_len=5, soft_punish_cache=3),
        rewards.get_repetition_penalty_reward(ngram_size=1),
    ]
    batch, returns, metrics = collect(functions, lm, [[{"role": "user", "content": "a"}]])
    ids = unpad(batch["action"], batch["mask"][..., 0])
    wanted = sum(torch.tensor(function(completion_ids=ids)) for function in functions[1:])
    torch.testing.assert_close(returns, wanted)
    assert len(wanted.unique()) > 1
    assert metrics["reward/think_format_reward"] == 0


def test_so_does_its_accuracy_reward():
    from trl.rewards import accuracy_reward

    lm = CausalLM(tiny_model(), tokenizer=word_tokenizer(TEMPLATE))
    lm.tokenizer.decode = lambda *_, **__: r"\boxed{\frac{1}{2}}"
    rows = [
        {"prompt": [{"role": "user", "content": x}], "solution": y}
        for x, y in zip("abc", ("$0.5$", "$2$", "not maths"), strict=True)
    ]
    batch, returns, _ = collect(accuracy_reward, lm, rows)
    index = batch["prompt_index"][:, 0]
    assert (returns == (index == 0)).all()
    assert (batch["mask"].flatten(1).any(1) == (index < 2)).all()


def test_a_real_classifier_gives_its_labels_logit():
    reward = rl_core.make("reward", "classifier", SENTIMENT, label="POSITIVE", batch_size=2)
    completions = [" wonderful.", " dull and far too long.", " dull." * 400 + " Superb!" * 300]
    found = reward(["The film was"] * 3, completions)
    pipeline = transformers.pipeline(model=SENTIMENT, function_to_apply="none", top_k=None)
    for score, text in zip(found, completions[:2], strict=False):
        logits = {x["label"]: x["score"] for x in pipeline([f"The film was{text}"])[0]}
        assert score == pytest.approx(logits["POSITIVE"], abs=1e-4)
    assert found[1] < 0 < min(found[0], found[2])
    with pytest.raises(UsageError, match=r"needs one of its labels.*NEGATIVE, POSITIVE"):
        collect(SENTIMENT)


@pytest.mark.parametrize("pad", [None, 1])
def test_a_reward_model_reads_the_conversation_through_its_own_template(pad):
    config = tiny_model("llama", num_labels=1, pad_token_id=pad).config
    model = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    model.save_pretrained("models/judge")
    word_tokenizer(TEMPLATE).save_pretrained("models/judge")
    loaded = type(model).from_pretrained("models/judge")
    shutil.copytree("models/judge", "judge")
    for reward in ("models/judge", "judge", loaded):
        batch, returns, metrics = collect(reward, prompts=[{"prompt": "a", "turns": "b c"}])
        completions = [[x for x in y if x] for y in unpad(batch["action"], batch["mask"][..., 0])]
        wanted = [model(torch.tensor([[9, 2, 9, *x]])).logits.item() for x in completions]
        assert returns.tolist() == pytest.approx(wanted, abs=1e-4)
        assert "reward/judge" in metrics


def test_a_recipe_mixes_names_and_tables(tmp_path):
    (tmp_path / "own.py").write_text("def two(completion):\n    return 2\n")
    overlong = "trl.rewards:get_soft_overlong_punishment"
    rewards = ["own.py:two", {"name": overlong, "max_completion_len": 0, "soft_punish_cache": 1}]
    env = {"name": "prompts", "prompts": ["a"], "reward": rewards, "max_new_tokens": 2}
    recipe = {"frames": 1, "env": env, "module": {"model": save_tiny("tiny")}}
    run = rl_train.train(recipe, out="run", quiet=True)
    assert json.loads((run.directory / "metrics.jsonl").read_text())["reward/two"] == 2
    assert rl_train.evaluate("run")["return_mean"] == 1


def test_a_reward_that_never_gives_a_number_is_named_once_beside_one_that_does(caplog):
    def forgets(completion):
        pass

    collect([lambda prompts: [1] * len(prompts), forgets])
    (message,) = caplog.messages
    assert message.startswith("the reward forgets returned None for row")


def test_a_reward_that_runs_code_which_exits_is_named():
    async def exits_later(completion):
        sys.exit(0)

    for reward in (lambda completion: sys.exit(0), exits_later):
        with pytest.raises(UsageError, match=r"raised .*SystemExit\(0\).* for row"):
            collect(reward)


def test_weights_must_match():
    with pytest.raises(UsageError, match="1 rewards and 2 reward_weights"):
        collect(lambda: 0, reward_weights=[1, 2])


def test_a_kl_penalty_comes_out_of_each_tokens_reward():
    lm = tiny_lm()
    env = PromptEnv(lm, prompts=["a"], reward=lambda: 1, max_new_tokens=4)
    collector = CompletionCollector(env, lm, kl_penalty=0.5, loss=GRPOLoss(lm))
    lm.model.load_state_dict(tiny_model(seed=1).state_dict())
    batch = next(iter(collector))
    log_ratio = (batch["action_log_prob"] - batch["ref_log_prob"]).sum(1)
    torch.testing.assert_close(batch["next", "reward"].sum((1, 2)), 1 - 0.5 * log_ratio)
    assert batch["next", "raw_reward"].sum() == len(batch)
    assert collector.metrics["kl_to_ref"] > 0.1
    assert collector.metrics["tokens_computed_reference"] == collector.metrics["tokens_distinct"]
