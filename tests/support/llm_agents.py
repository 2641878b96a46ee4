"""Agents, and tiny chat models for them to call."""

import contextlib

from llm_models import tiny_model, word_tokenizer

from rl_envs_llm import CausalLM, PromptEnv

TEMPLATE = (
    "{% for m in messages %}{{ 'h' if m.role == 'user' else 'i' }} {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}i{% endif %}"
)


def chat_lm(kind="llama", **options):
    return CausalLM(tiny_model(kind), tokenizer=word_tokenizer(TEMPLATE), **options)


def save_chat_model(folder, seed=0):
    tiny_model("llama", seed).save_pretrained(folder)
    word_tokenizer(TEMPLATE).save_pretrained(folder)


def agent_env(lm, agent, **options):
    defaults = {"prompts": ["a b"], "num_envs": 1, "holdout": 0, "max_new_tokens": 4}
    return contextlib.closing(PromptEnv(lm, agent=agent, **defaults | options))


def user(text):
    return [{"role": "user", "content": text}]


def say(client, text, **options):
    reply = client.chat.completions.create(model="any", messages=user(text), **options)
    return reply.choices[0].message.content


def chat_twice(client, prompt):
    return len(say(client, f"{prompt} {say(client, prompt)}"))
