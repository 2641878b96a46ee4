"""verifiers, OpenEnv and OpenAI's Agents SDK. Each test runs only where its library is there."""

import contextlib
import socket
import threading

import pytest
import uvicorn
from llm_agents import agent_env, chat_lm
from llm_models import Scripted, language_model

from rl_agents import OpenEnvAgent, VerifiersEnv
from rl_envs_llm import Sampler


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def adding():
    """A sampler that calls the tool, and then answers."""
    lm = language_model("qwen2_5.jinja")
    call = '<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>'
    return Scripted(lm, [lm.tokenizer.encode(f"{text}<|im_end|>") for text in (call, "5")])


def assert_it_added(episode, sampler):
    assert ([call.tokens for call in episode.calls], episode.total_reward) == (sampler.turns, 1)
    assert "<tool_response>\n5\n" in sampler.model.tokenizer.decode(episode.calls[1].context)


def test_an_agent_of_openais_sdk_uses_its_tool():
    sdk, sampler = pytest.importorskip("agents.run") and pytest.importorskip("agents"), adding()

    async def run(client, prompt):
        model = sdk.OpenAIChatCompletionsModel("policy", client)
        agent = sdk.Agent("adder", tools=[sdk.function_tool(add)], model=model)
        config = sdk.RunConfig(tracing_disabled=True)
        return (await sdk.Runner.run(agent, prompt, run_config=config)).final_output == "5"

    with agent_env(sampler.model, run, max_new_tokens=60) as env:
        assert_it_added(*env.play(sampler), sampler)


def test_a_verifiers_environment_gives_the_data_the_tools_and_the_reward():
    verifiers, sampler = pytest.importorskip("verifiers"), adding()
    from datasets import Dataset

    def is_right(completion, answer):
        return float(completion[-1]["content"] == answer)

    def load_environment(answer):
        data = Dataset.from_list([{"question": "2 + 3?", "answer": answer}])
        return verifiers.ToolEnv(tools=[add], dataset=data, rubric=verifiers.Rubric([is_right]))

    def play(answer, **options):
        options |= {"id": load_environment, "args": {"answer": answer}, "num_envs": 1}
        with contextlib.closing(VerifiersEnv(sampler.model, **options)) as env:
            return env.play(sampler)[0]

    assert_it_added(play("5"), sampler)
    assert play("6").metrics["reward/agent/is_right"] == 0
    cut = play("5", max_turns=1)
    assert (cut.truncated, cut.error, cut.total_reward) == (True, None, 0)


def test_each_episode_has_a_session_of_an_openenv_server():
    served = pytest.importorskip("openenv.core.env_server")

    class Say(served.Action):
        text: str

    class Shown(served.Observation):
        text: str

    class Countdown(served.Environment):
        SUPPORTS_CONCURRENT_SESSIONS, state = True, served.State()

        def reset(self, seed=None, **_):
            self.left = seed
            return Shown(text="c")

        def step(self, action, **_):
            self.left -= 1
            return Shown(text="d", reward=len(action.text), done=not self.left)

    app = served.create_fastapi_app(Countdown, Say, Shown, max_concurrent_envs=8)
    server, lm = uvicorn.Server(uvicorn.Config(app, log_config=None)), chat_lm()
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    agent = OpenEnvAgent(url=url, action="text", observation="text")
    rows = [{"prompt": "a", "seed": seed} for seed in (2, 9)]
    with agent_env(lm, agent, prompts=rows, num_envs=2, max_turns=3) as env:
        episodes = env.play(Sampler(lm), samples=2)
    server.should_exit = True
    thread.join()
    for episode in episodes:
        assert (len(episode.calls), episode.truncated) == [(2, False), (3, True)][
            episode.prompt_index
        ]
        assert episode.total_reward == sum(len(call.text) for call in episode.calls)
        assert lm.tokenizer.decode(episode.calls[0].context) == "h a c i"
