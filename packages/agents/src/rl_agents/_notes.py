"""The agent of the recipe `agent-grpo`, which is written for any OpenAI client."""

import re
from typing import Annotated, Any

from annotated_types import Interval
from openai import OpenAI

import rl_core
from rl_core import checked


def run(client: OpenAI, prompt: str, contents: dict[str, str], answer: str) -> float:
    """Open a container, sum up what happened, and answer from that summary alone."""

    def ask(text: str, max_tokens: int) -> str:
        reply = client.chat.completions.create(
            model="policy", messages=[{"role": "user", "content": text}], max_tokens=max_tokens
        )
        return reply.choices[0].message.content or ""

    history = open_container(ask(prompt, 5), contents)
    summary = ask(f"Shorten this: {history}", 6)
    reply = ask(f"Notes: {summary}\nWhat was found? Reply with one word.", 3)
    return float(answer in _words(reply))


def open_container(name: str, contents: dict[str, str]) -> str:
    """The tool, which opens the first container that is named."""
    named = [word for word in _words(name) if word in contents]
    return f"The {named[0]} holds a {contents[named[0]]}." if named else "Nothing was opened."


def _words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())


@checked
def questions(
    *, count: Annotated[int, Interval(ge=2, le=1_000_000)] = 2000, evaluation: bool = False
) -> list[dict[str, Any]]:
    """Each asks what is in one of two containers, whose `contents` only the tool can show.

    Args:
        count: How many to make.
        evaluation: Draw the contents from the fifth of the nouns that training never sees.
    """
    secrets, rows = rl_core.make("prompts", "secrets", count=count, evaluation=evaluation), []
    for row, other in zip(secrets, [*secrets[1:], secrets[0]], strict=True):
        if (wanted := row["container"]) != (decoy := other["container"]):
            contents = {wanted: row["secret"], decoy: other["secret"]}
            prompt = f"What is in the {wanted} near the {decoy}?"
            rows.append({"prompt": prompt, "contents": contents, "answer": row["secret"]})
    return rows
