"""Agents that are trained through the endpoint."""

import asyncio
import gc
import json
import os
import random
import signal
import socket
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import openai
import pytest
import torch
import transformers
from llm_agents import agent_env, chat_lm, save_chat_model, say, user
from llm_models import plain_log_prob, tiny_model, word_tokenizer

import rl_train
from rl_core import UsageError
from rl_envs_llm import CompletionCollector, Sampler, make_batch
from rl_envs_llm._finetune.summary import examples
from rl_objectives import GroupRelativeEstimator, GRPOLoss


async def wandering(client, prompt):
    """It forks, calls sub-agents at once, streams, and then starts afresh from a summary."""
    create = client.chat.completions.create
    drafts = (await create(model="x", messages=user(prompt), n=2)).choices
    asked = [create(model="x", messages=[*user(prompt), x.message, *user("c")]) for x in drafts]
    notes = " ".join(reply.choices[0].message.content for reply in await asyncio.gather(*asked))
    stream = await create(model="x", messages=user(f"d {notes}"), stream=True, stop="e")
    return len("".join([chunk.choices[0].delta.content async for chunk in stream]) + notes)


@pytest.mark.parametrize("kind", ["llama", "convolution"])
def test_the_gradient_is_that_of_a_pass_over_each_call_and_each_first_ratio_is_one(kind):
    lm = chat_lm(kind, temperature=0.7)
    with agent_env(lm, wandering, prompts=["a b", "a c"], num_envs=2) as env:
        episodes = env.play(Sampler(lm), samples=4)
    assert [len(episode.calls) for episode in episodes] == [5] * 8
    batch = GroupRelativeEstimator()(make_batch(lm, episodes))
    GRPOLoss(lm, entropy_coeff=0)(batch)["loss_objective"].backward()
    found = [weight.grad.clone() for weight in lm.model.parameters()]

    lm.zero_grad()
    returns = torch.tensor([episode.total_reward for episode in episodes]).view(2, 4)
    advantages = (returns - returns.mean(1, True)) / returns.std(1, keepdim=True)
    terms = []
    for episode, advantage in zip(episodes, advantages.flatten(), strict=True):
        for call in episode.calls:
            log_prob = plain_log_prob(lm.model, call.context, call.tokens, 0.7)
            ratio = (log_prob - torch.tensor(call.log_probs)).exp()
            torch.testing.assert_close(ratio.detach(), torch.ones_like(ratio), atol=1e-4, rtol=0)
            terms.append(-advantage * ratio)
    torch.cat(terms).mean().backward()
    wanted = [weight.grad for weight in lm.model.parameters()]
    assert max(x.abs().max() for x in wanted) > 0.01
    torch.testing.assert_close(found, wanted, atol=2e-4, rtol=1e-3)


def send_and_hang_up(base_url, api_key, text, cut):
    body = json.dumps({"messages": user(text)})
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {api_key}\r\n"
    message = f"{head}Content-Length: {len(body)}\r\n\r\n{body}".encode()
    with socket.create_connection(("127.0.0.1", int(base_url.split(":")[2][:-3]))) as connection:
        connection.sendall(message[: len(message) - cut])


def test_256_episodes_that_crash_hang_and_hang_up_lose_and_misplace_no_call():
    lm, heard, released = chat_lm(), {}, threading.Event()
    together = threading.Barrier(256, timeout=60)
    fates = random.Random(0).choices(["crash", "hang", "hang up", "stream", "well", "well"], k=256)

    def agent(client, base_url, api_key, prompt, number):
        together.wait()
        heard[number] = [say(client, prompt)]
        if fates[number] == "crash":
            raise OSError("the sandbox is gone")
        if fates[number] == "hang":
            released.wait()
        if fates[number] == "hang up":
            send_and_hang_up(base_url, api_key, f"{prompt} j", cut=number % 2)
        if fates[number] == "stream":
            create = client.chat.completions.create
            with create(model="x", messages=user(f"{prompt} g"), stream=True) as stream:
                heard[number].append(next(stream).choices[0].delta.content)
        heard[number].append(say(client, f"{prompt} f"))
        return number

    rows = [{"prompt": " ".join("abcd"[n >> k & 3] for k in (0, 2, 4, 6))} for n in range(256)]
    rows = [row | {"number": number} for number, row in enumerate(rows)]
    with agent_env(lm, agent, prompts=rows, num_envs=256, timeout=5) as env:
        episodes = env.play(Sampler(lm))
    released.set()
    for episode in episodes:
        number, prompt = episode.prompt_index, rows[episode.prompt_index]["prompt"]
        shown = [lm.tokenizer.decode(call.context) for call in episode.calls]
        assert all(text.startswith(f"h {prompt} ") for text in shown)
        # An answer may have been sent before the server saw that nobody was listening.
        calls = [x for x, text in zip(episode.calls, shown, strict=True) if " j" not in text]
        for call, text in zip(calls, heard[number], strict=True):
            assert call.text.startswith(text) if fates[number] == "stream" else call.text == text
        failed = fates[number] in ("crash", "hang")
        assert (episode.error is not None, episode.reward is None) == (failed, failed)
        assert episode.total_reward == number * (not failed)


def test_batches_leave_no_memory_threads_or_keys_behind():
    lm, keys, sizes = chat_lm(), [], []

    def agent(client, api_key, base_url, number):
        keys[:] = [base_url, api_key]
        return len(say(client, "a b")) / number

    rows = [{"prompt": "a", "number": number} for number in range(4)]
    with agent_env(lm, agent, prompts=rows, num_envs=4) as env:
        env.play(Sampler(lm), samples=4)
        threads = threading.active_count()
        tracemalloc.start()
        for _ in range(4):
            env.play(Sampler(lm), samples=4)
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        assert sizes[-1] - sizes[0] < 150_000
        assert threading.active_count() <= threads + 16
        with pytest.raises(openai.AuthenticationError):
            say(openai.OpenAI(base_url=keys[0], api_key=keys[1]), "a")


def test_a_result_is_a_reward_or_goes_to_the_envs():
    lm, seen = chat_lm(), []

    def reward(completion, result, turns):
        seen.append((completion, result, turns[-1]["content"]))
        return 10

    def agent(client, given):
        say(client, "a")
        return given

    for given, total in [("text", 10), ([1], 10), (2, 10), ({"score": 3, "steps": 7}, 13)]:
        with agent_env(lm, agent, prompts=[{"prompt": "a", "given": given}], reward=reward) as env:
            (episode,) = env.play(Sampler(lm))
        said = episode.calls[0].text
        assert seen[-1] == (given if given == "text" else said, given, said)
        assert episode.total_reward == total
    assert episode.metrics["reward/agent/steps"] == 7


def test_a_number_is_an_answer_if_a_reward_takes_the_result_and_otherwise_a_reward():
    lm = chat_lm()

    def total(answer, reward):
        with agent_env(lm, lambda client: [say(client, "a"), answer][1], reward=reward) as env:
            return env.play(Sampler(lm))[0].total_reward

    assert [total(x, lambda result: result == 42) for x in (42, 1000, torch.nan)] == [1, 0, 0]
    assert total(42, lambda completion: -1) == 41


def test_rewards_that_read_messages_get_the_agents_answer_and_not_its_drafts():
    lm, seen = chat_lm(), []
    config = tiny_model("llama", num_labels=1).config
    judge = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    judge.save_pretrained("judge")
    word_tokenizer("{% for m in messages %}{{ m.content }} {% endfor %}").save_pretrained("judge")

    def agent(client):
        say(client, "b"), say(client, "c")
        return "d e"

    def as_in_trl(completions, **kwargs):
        seen.extend(completions)
        return [0]

    with agent_env(lm, agent, prompts=[user("a")], reward=[as_in_trl, "judge"]) as env:
        (episode,) = env.play(Sampler(lm))
    wanted = judge(torch.tensor([lm.tokenizer.encode("a d e")])).logits.item()
    assert episode.total_reward == pytest.approx(wanted, abs=1e-5)
    assert seen == [[{"role": "assistant", "content": "d e"}]]


def test_an_agents_client_has_its_episodes_key_whatever_openais_variables_say(monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Authorization: Bearer for-a-gateway")
    lm = chat_lm()
    with agent_env(lm, lambda client: len(say(client, "a"))) as env:
        (episode,) = env.play(Sampler(lm))
    assert episode.total_reward == len(episode.calls[0].text)


def test_the_columns_that_an_agent_takes_are_its_own_to_show():
    def agent(client, tools):
        return len(say(client, " ".join(tools)))

    lm = chat_lm()
    with agent_env(lm, agent, prompts=[{"prompt": "a", "tools": ["b", "c"]}]) as env:
        (episode,) = env.play(Sampler(lm))
    assert lm.tokenizer.decode(episode.calls[0].context) == "h b c i"


def test_an_agent_that_gives_up_at_a_limit_is_cut_and_not_left_out():
    def endless(client):
        while True:
            say(client, "a")

    lm = chat_lm()
    with agent_env(lm, endless, max_turns=3, failure_reward=-1) as env:
        (episode,) = env.play(Sampler(lm))
    assert (len(episode.calls), episode.truncated, episode.error) == (3, True, None)
    assert episode.total_reward == -1


@pytest.mark.parametrize("reward", [None, lambda: 0])
@pytest.mark.parametrize(("scores", "wanted"), [((-3, -2, -9), -3), ((3, 2, -9), 0)])
def test_giving_up_at_a_limit_earns_no_more_than_finishing(reward, scores, wanted):
    left = {"a": [*scores[:2], None], "b": [scores[2]] * 3}

    def agent(client, prompt):
        score = left[prompt].pop()
        while say(client, prompt) is not None and score is None:
            pass
        return score

    lm = chat_lm()
    with agent_env(lm, agent, prompts=["a", "b"], num_envs=2, max_turns=2, reward=reward) as env:
        episodes = env.play(Sampler(lm), samples=3)
    assert [episode.total_reward for episode in episodes if episode.truncated] == [wanted]


def test_giving_up_alone_earns_no_more_than_finishing_another_prompt():
    def agent(client, prompt):
        while say(client, prompt) is not None and prompt == "a":
            pass
        return -4

    lm = chat_lm()
    with agent_env(lm, agent, prompts=["a", "b"], num_envs=2, max_turns=2) as env:
        assert [episode.total_reward for episode in env.play(Sampler(lm))] == [-4, -4]


def test_a_sample_says_where_a_call_does_not_go_on_from_the_last():
    lm = chat_lm()
    with agent_env(lm, lambda client: len(say(client, "a b") + say(client, "a c"))) as env:
        (episode,) = env.play(Sampler(lm))
    (shown,) = examples([episode], lm.tokenizer, rewarded=True)
    first, second = (lm.tokenizer.decode(call.tokens) for call in episode.calls)
    mark = "[another context, after the first 2 of the prompt's 4 tokens]"
    assert shown["completion"] == f"{first}\n\n{mark}\nc i {second}"


def test_a_setting_that_would_bias_training_is_refused_unless_it_is_the_models_or_overridden():
    lm = chat_lm(temperature=0.5)

    def agent(client, options):
        return len(say(client, "a", **options))

    def play(options, **more):
        with agent_env(lm, agent, prompts=[{"prompt": "a", "options": options}], **more) as env:
            return env.play(Sampler(lm))[0].calls[0]

    for options in ({"temperature": 0}, {"top_p": 0.5}, {"seed": 1}, {"presence_penalty": 1}):
        with pytest.raises(UsageError, match=f"BadRequestError.*{next(iter(options))}"):
            play(options)
    own = {"temperature": 0.5, "top_p": 1, "presence_penalty": 0}
    for call in (play(own), play({"temperature": 2, "seed": 1}, override_sampling=True)):
        wanted = plain_log_prob(lm.model, call.context, call.tokens, 0.5)
        assert call.log_probs == pytest.approx(wanted.tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("agent", "options", "message"),
    [
        (lambda prompt: 0, {}, "needs a parameter `client`"),
        (lambda client, promt: 0, {}, "'promt'.*Did you mean 'prompt'"),
        (lambda client: 1, {}, "made no call"),
        (lambda client: say(client, "a"), {}, "must return a finite number"),
        (lambda client: [say(client, "a"), torch.nan][1], {"reward": lambda: 0}, "returned nan"),
        (lambda client: [say(client, "a"), np.float32("inf")][1], {"reward": lambda: 0}, "inf"),
        (lambda client: 0, {"stop": "a"}, "env.stop cannot go with it"),
        (lambda client: 0, {"prompts": [{"prompt": "a", "system": "b"}]}, "no parameter `system`"),
        (lambda client: 0, {"chat": False}, "env.chat = false cannot go with it"),
        (lambda client, model: 0, {"prompts": [{"prompt": "a", "model": "b"}]}, "`model`.*rename"),
        (lambda client: {}[0], {}, "KeyError.*\n.*test_agent_training.py"),
    ],
)
def test_mistakes_are_named(agent, options, message):
    lm = chat_lm()
    with pytest.raises(UsageError, match=message), agent_env(lm, agent, **options) as env:
        next(iter(CompletionCollector(env, lm, samples=2)))


AGENT = """
import os, signal
from openai import OpenAI

def run(base_url, api_key, prompt, answer):
    if os.getenv("DIE") and os.path.exists("run/samples.jsonl"):
        if len(open("run/metrics.jsonl").readlines()) >= 3:
            os.kill(os.getpid(), signal.SIGKILL)
    client = CLIENT.with_options(base_url=base_url, api_key=api_key)
    messages = [{"role": "user", "content": prompt}]
    reply = client.chat.completions.create(model="x", messages=messages)
    return reply.choices[0].message.content == answer

CLIENT = OpenAI(base_url="http://127.0.0.1:1", api_key="unused")
"""
RECIPE = """
updates = 16
checkpoint_frames = 32

[env]
name = "prompts"
prompts = "prompts.csv"
agent = "agent.py:run"
max_new_tokens = 1
num_envs = 2
holdout = 0.0

[module]
model = "tiny"

[collector]
samples = 16

[learner]
learning_rate = 5e-3
"""


def test_a_run_that_is_killed_in_an_episode_resumes_and_learns():
    save_chat_model("tiny")
    Path("prompts.csv").write_text("prompt,answer\na,e\nc,f\n")
    Path("agent.py").write_text(AGENT)
    Path("recipe.toml").write_text(RECIPE)
    command = [sys.executable, "-m", "rl_core", "train", "recipe.toml", "--out", "run"]
    killed = subprocess.run(command, env=os.environ | {"DIE": "1"}, capture_output=True, text=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    before = Path("run/metrics.jsonl").read_text().splitlines()
    rl_train.resume("run", quiet=True)
    lines = Path("run/metrics.jsonl").read_text().splitlines()
    rows = [*map(json.loads, lines)]
    assert (lines[:2], [row["total_updates"] for row in rows]) == (before[:2], [*range(1, 17)])
    assert rows[0]["return_mean"] < 0.3
    assert max(row.get("log_prob_gap_max", 0) for row in rows) < 1e-4
    assert rl_train.evaluate("run")["return_mean"] == 1
