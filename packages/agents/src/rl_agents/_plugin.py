from rl_core import Component, hookimpl

_COMPONENTS = [
    ("command", "serve", "._command:main", "Offer a language model at an OpenAI-style endpoint."),
    ("adapter", "agent-host", "._host:AgentHost", "Answers the calls of env.agent."),
    ("sampler", "vllm", ":VLLMSampler", "Sample on a server that speaks vLLM's protocol."),
    ("env", "verifiers", ":VerifiersEnv", "An environment of the verifiers library."),
    ("agent", "openenv", ":OpenEnvAgent", "Plays the environment of an OpenEnv server."),
    ("agent", "notes", "._notes:run", "Uses a tool, sums up, and answers from its summary."),
    ("prompts", "notes", "._notes:questions", "The questions of the agent 'notes'."),
    (
        "recipe",
        "agent-grpo",
        ":recipes/agent-grpo.toml",
        "SmolLM2-135M-Instruct learns to serve an agent that has a tool and a summary.",
    ),
]


@hookimpl
def rl_components() -> list[Component]:
    return [Component(kind, name, f"rl_agents{to}", text) for kind, name, to, text in _COMPONENTS]
