"""Sampling on a server that speaks vLLM's protocol."""

import contextlib
import http.server
import json
import os
import re
import subprocess
import sys
import threading
from pathlib import Path

import peft
import pytest
import torch
from llm_agents import agent_env, chat_twice, save_chat_model
from llm_models import plain_log_prob, save_tiny

import rl_train
from rl_agents import ModelServer, VLLMSampler
from rl_core import UsageError
from rl_envs_llm import CausalLM


@pytest.fixture(autouse=True)
def _model(_seeded_and_elsewhere):
    save_chat_model("tiny")


def connect(lm, server, **options):
    options = {"url": server.url, "api_key": server.api_key, "adapter_dir": "adapters", **options}
    return contextlib.closing(VLLMSampler(lm, **options))


def test_an_agents_calls_are_sampled_by_each_new_adapter_with_the_modules_settings():
    lm = CausalLM("tiny", lora_rank=2, temperature=0.7)
    server = ModelServer(CausalLM("tiny"), adapters=True)
    with server, connect(lm, server) as sampler, agent_env(lm, chat_twice) as env:
        for _ in range(2):
            with torch.no_grad():
                for weight in (x for x in lm.model.parameters() if x.requires_grad):
                    weight.normal_(std=0.2)
            calls = [call for episode in env.play(sampler, samples=3) for call in episode.calls]
            assert len({str(call.tokens) for call in calls}) > 3
            for call in calls:
                wanted = plain_log_prob(lm.model, call.context, call.tokens, 0.7)
                assert call.log_probs == pytest.approx(wanted.tolist(), abs=1e-4)
            assert len([*Path("adapters").iterdir()]) == 1
    assert not any(Path("adapters").iterdir())


def test_a_server_that_would_spoil_training_is_refused(monkeypatch):
    def refused(message, server, lm=None, **options):
        lm = lm or CausalLM("tiny", lora_rank=2, temperature=0.5)
        with pytest.raises(UsageError, match=message), connect(lm, server, **options) as sampler:
            sampler.generate(["a"], max_new_tokens=2)

    save_chat_model("other", seed=1)
    with ModelServer(CausalLM("other"), adapters=True) as server:
        refused("must serve the model that module.model names", server)
        refused("401", server, api_key="wrong")
        refused("^the sampler's key must be", server, api_key="two\nlines")
        refused("^the sampler's url must not hold", server, url=server.url.replace("//", "//a:b@"))
        refused("set module.lora_rank", server, CausalLM("tiny"))
    with ModelServer(CausalLM("tiny")) as server:
        refused("started with --adapters", server)
    refused("for 0.1 s, .* does not answer", server, retry_seconds=0.1)

    pick = CausalLM.pick

    def with_raw_log_probs(self, output, noise, settings):  # as vLLM has by default
        token, _, value = pick(self, output, noise, settings)
        return token, output.logits.log_softmax(1).gather(1, token), value

    monkeypatch.setattr(CausalLM, "pick", with_raw_log_probs)
    with ModelServer(CausalLM("tiny"), adapters=True) as server:
        refused("--logprobs-mode processed_logprobs", server)


def test_a_run_learns_through_another_process_and_survives_its_restart(monkeypatch, caplog):
    monkeypatch.setenv("RL_CORE_API_KEY", "a key for this test")
    command = [sys.executable, "-m", "rl_core", "serve", "tiny", "--adapters", "--port", "0"]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
    with contextlib.ExitStack() as stack:
        stack.enter_context(process)
        stack.callback(process.kill)
        url, port = re.search(r"http://127.0.0.1:(\d+)/v1", process.stdout.readline()).group(0, 1)
        env = {"name": "prompts", "prompts": ["a"], "reward": lambda completion: completion == "e"}
        recipe = {
            "updates": 14,
            "env": env | {"max_new_tokens": 1, "holdout": 0, "num_envs": 1},
            "module": {"model": "tiny", "lora_rank": 4},
            "collector": {"samples": 24, "sampler": {"name": "vllm", "url": url}},
            "learner": {"learning_rate": 2e-2},
        }

        def restart():  # here, which saves the start of another process
            options = {"port": int(port), "api_key": os.environ["RL_CORE_API_KEY"]}
            stack.enter_context(ModelServer(base, adapters=True, **options))

        base = CausalLM("tiny")
        with rl_train.Trainer(recipe, out="run", quiet=True) as trainer:
            rows = [trainer.step() for _ in range(3)]
            process.kill()
            process.wait()
            threading.Timer(0.5, restart).start()
            rows += [trainer.step() for _ in range(11)]
    assert "does not answer" in caplog.text
    assert rows[0]["return_mean"] < 0.3 < 0.8 < rows[-1]["return_mean"]
    assert max(row.get("log_prob_gap_max", 0) for row in rows) < 1e-4
    assert {row["tokens_computed_sampling"] for row in rows[1:]} == {0}
    assert "a key for" not in json.dumps([x.read_text() for x in Path("run").glob("*.*")])


def test_an_adapter_that_a_restart_has_lost_is_loaded_again():
    lm, base = CausalLM("tiny", lora_rank=2), CausalLM("tiny")
    server, options = ModelServer(base, adapters=True), {"noise": torch.rand(4, 5)}
    with connect(lm, server) as sampler:
        before = sampler.generate(["a"] * 4, max_new_tokens=5, **options)
        server.close()
        port = int(server.url.split(":")[2].removesuffix("/v1"))
        with ModelServer(base, adapters=True, port=port, api_key=server.api_key):
            after = sampler.generate(["a"] * 4, max_new_tokens=5, **options)
    assert [call.tokens for call in before] == [call.tokens for call in after]


def test_the_server_is_sent_nothing_of_the_users_openai_account(monkeypatch):
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "Gateway-Key: private")
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, "private")
    sent = []

    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            sent.extend(self.headers.values())
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_error(403)

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        options = {"url": f"http://127.0.0.1:{server.server_port}", "api_key": "its own"}
        sampler = VLLMSampler(CausalLM("tiny", lora_rank=2), adapter_dir="adapters", **options)
        with pytest.raises(UsageError, match="403"), contextlib.closing(sampler):
            sampler.generate(["a"], max_new_tokens=1)
        server.shutdown()
    assert "Bearer its own" in sent
    assert "private" not in sent


def test_an_adapter_that_trains_biases_leaves_the_served_base_model_as_it_was():
    options = {"r": 2, "bias": "all", "target_modules": ["c_attn"], "fan_in_fan_out": True}
    config = peft.LoraConfig(task_type="CAUSAL_LM", **options)
    lm = CausalLM(peft.get_peft_model(CausalLM(save_tiny("biased")).model, config))
    with torch.no_grad():
        for weight in (x for x in lm.model.parameters() if x.requires_grad):
            weight.normal_(std=0.2)
    base = CausalLM("biased")
    with ModelServer(base, adapters=True) as server, connect(lm, server) as sampler:
        (call,) = sampler.generate(["a"], max_new_tokens=3)
    wanted = plain_log_prob(lm.model, call.context, call.tokens)
    assert call.log_probs == pytest.approx(wanted.tolist(), abs=1e-4)
    torch.testing.assert_close(base.state_dict(), CausalLM("biased").state_dict())
