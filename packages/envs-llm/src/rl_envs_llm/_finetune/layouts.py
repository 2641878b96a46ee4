"""What a row of the data means: a prompt, a demonstration, or a preference between two answers."""

import itertools
import re
from collections.abc import Callable, Mapping
from typing import Any

from rl_core import UsageError, refuse
from rl_envs_llm._finetune.prompt_files import PromptSource, read_records, which_column
from rl_envs_llm._model.turn_ends import Message
from rl_envs_llm._turns.messages import (
    MEDIA,
    Prompt,
    from_json,
    is_given,
    read_content,
    read_prompt,
)

Row = dict[str, Any]
Layout = Callable[[Row, str, str], Prompt]
"""Makes a prompt from a row, the name of its prompt's column, and its place."""
_CONVERSATIONS = ("messages", "conversations", "conversation")
_ROLES = {"system", "developer", "user", "assistant", "tool", "ipython", "environment"}
_ALPACA = "instruction and input"  # in place of one column's name


def as_prompt(row: Row, column: str, place: str) -> Prompt:
    """A row as a prompt. Of a whole conversation, that is all before its last answer."""
    key = _prompt_key(row, column, place)
    prompt = _prompt(row, key, place)
    if key == column or isinstance(content := prompt.content, str):
        return prompt
    asked = max((n for n, x in enumerate(content, 1) if x["role"] != "assistant"), default=0)
    return prompt._replace(content=read_prompt(content[:asked], f"the prompt in {place}"))


def as_demonstration(row: Row, column: str, place: str, completion_column: str) -> Prompt:
    """A row with one answer, which runs from the model's first turn to its last, or is empty."""
    if str(row.get("label")).lower() == "false":
        refuse(f"{place} has `label` false, which marks an answer not to imitate; leave it out")
    names = [completion_column, re.sub(r"\W+", "_", completion_column.lower())]  # as in a table
    names += ["output", "response"] * (completion_column == "completion" and "instruction" in row)
    given = next((row[name] for name in names if row.get(name) is not None), None)
    key = _conversation_key(row) if given is None else None
    if key and not is_given(row[key]):
        return Prompt("", row, place, ([],))
    prompt = _prompt(row, key or _prompt_key(row, column, place), place)
    if given is None and isinstance(content := prompt.content, list):
        for role in {message["role"] for message in content} - _ROLES:
            refuse(f"{place} has the role {role!r}; is that the user's, or the assistant's?")
        turns = (n for n, message in enumerate(content) if n and message["role"] == "assistant")
        first = next(turns, len(content))
        return prompt._replace(content=content[:first], answers=(_answer(content[first:], place),))
    if row.keys().isdisjoint(names):
        hint = "use the env 'preferences'" if "chosen" in row else "set completion_column"
        raise UsageError(f"{place} has no {completion_column!r}, but {[*row]}; {hint}")
    return _answered(prompt, _answer(given, place) if is_given(given) else [])


def as_preference(row: Row, column: str, place: str) -> Prompt:
    """A row with a chosen and a rejected answer, whose common start may be the prompt."""
    for key in (key for key in ("chosen", "rejected") if row.get(key) is None):
        raise UsageError(f"{place} has no {key!r}, but {[*row]}")
    chosen, rejected = sides = [_content(row[key], place) for key in ("chosen", "rejected")]
    if isinstance(chosen, str) != isinstance(rejected, str):
        raise UsageError(f"of the answers in {place}, one is a string and one a list of messages")
    has_prompt = column != "prompt" or _conversation_key(row) or {column, "instruction"} & {*row}
    prompt = _prompt(row, _prompt_key(row, column, place), place) if has_prompt else None
    is_whole = isinstance(chosen, list) and any(x["role"] != "assistant" for x in chosen[:1])
    if prompt and not is_whole:
        return _answered(prompt, *(_answer(side, place) for side in sides))

    pairs = zip(chosen[:-1], rejected[:-1], strict=False)
    shared = chosen[: sum(1 for _ in itertools.takewhile(_agree, pairs))]
    if isinstance(shared, str):
        if others := {"question", "query", "problem", "input"} & {*row}:
            raise UsageError(f"{place} has no {column!r}. {which_column(others)}")
        shared = shared[: max(shared.rfind(" "), shared.rfind("\n") + 1, 0)]  # whole words
    if not is_given(shared):
        raise UsageError(f"the answers in {place} share no prompt. {which_column(row)}")
    if prompt and not all(any(x in y for y in _texts(shared)) for x in _texts(prompt.content)):
        raise UsageError(f"the prompt in {place} is not the one that its answers start with")
    answers = tuple(_answer(side[len(shared) :], place) for side in sides)
    return Prompt(shared, row, place, answers, verbatim=isinstance(shared, str))


def read_prompts(
    source: PromptSource, column: str = "prompt", layout: Layout = as_prompt
) -> list[Prompt]:
    """The rows of a file, or of a list. A string stands for a row that has only a prompt."""
    prompts = []
    others = ["instruction", *_CONVERSATIONS, "chosen"] * (column == "prompt")
    for place, record in read_records(source, [column, *others]):
        row = dict(record) if isinstance(record, Mapping) else {column: record}
        for key in (key for key in MEDIA if is_given(row.get(key))):
            refuse(f"{place} has {key!r}, but only text can be shown; rename any other use")
        prompts.append(layout(row, column, place))
    return prompts


def _conversation_key(row: Row) -> str | None:
    return next((key for key in _CONVERSATIONS if isinstance(row.get(key), list)), None)


def _prompt_key(row: Row, column: str, place: str) -> str:
    """Where a row's prompt is: in the usual column, in a conversation, or as Alpaca has it."""
    if row.get(column) is None and (key := _conversation_key(row)):
        return key
    if row.get(column) is None and column == "prompt" and "instruction" in row:
        return _ALPACA
    if column not in row:
        raise UsageError(f"{place} has no {column!r}. {which_column(row)}")
    return column


def _prompt(row: Row, key: str, place: str) -> Prompt:
    what = f"the prompt in {place}"
    if key != _ALPACA:
        content = read_prompt(row[key], what)
        columns = {**row, key: content}
        return Prompt(content, {name: x for name, x in columns.items() if name != "prompt"}, place)
    parts = (row.get(name) for name in ("instruction", "input", "context"))
    question = "\n\n".join(map(str, filter(is_given, parts)))
    history = from_json(row["history"], what) if is_given(row.get("history")) else []
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise UsageError(f"the `history` in {place} must list pairs of a question and an answer")
    texts = [*(text for pair in history for text in pair), question]
    messages = [{"role": ("user", "assistant")[n % 2], "content": x} for n, x in enumerate(texts)]
    return Prompt(read_prompt(messages if history else question, what), row, place)


def _content(value: object, place: str) -> str | list[Message]:
    """An answer as text or messages, though it may be given as a number or as one message."""
    value = str(value) if type(value) in (int, float) else value
    return read_content([value] if isinstance(value, Mapping) else value, f"an answer in {place}")


def _answer(value: object, place: str) -> list[Message]:
    """An answer as messages, of which the first and the last are the assistant's."""
    if isinstance(content := _content(value, place), str):
        return [{"role": "assistant", "content": content}]
    turns = [n for n, message in enumerate(content) if message["role"] == "assistant"]
    if content and turns[:1] != [0]:
        raise UsageError(f"an answer in {place} must start with an assistant's message")
    return content[: max(turns, default=0) + 1]


def _answered(prompt: Prompt, *answers: list[Message]) -> Prompt:
    if isinstance(prompt.content, list) and prompt.content[-1]["role"] == "assistant":
        raise UsageError(f"the prompt in {prompt.place} ends in a turn that belongs in its answer")
    return prompt._replace(answers=answers)


def _agree(pair: tuple[Any, Any]) -> bool:
    """Whether two characters, or two messages but for their metadata, are the same."""
    one, other = pair
    if isinstance(one, str):
        return one == other
    return all(one.get(key) == other.get(key) for key in ("role", "content", "tool_calls"))


def _texts(content: str | list[Message]) -> list[str]:
    return (
        [content.strip()] if isinstance(content, str) else [x["content"].strip() for x in content]
    )
