"""The layouts in which people have their data, against the plain one and the template itself."""

import csv
import functools
import json
from pathlib import Path

import pytest
from llm_models import language_model, tiny_lm

from rl_core import Sources, UsageError
from rl_envs_llm import PromptEnv
from rl_envs_llm._finetune.demonstrations import DemonstrationEnv, PreferenceEnv

qwen = functools.cache(lambda: language_model("qwen3.jinja"))
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Adds."}}]
FUNCTION = {"name": "add", "arguments": {"a": 2}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def sharegpt(*pairs):
    return [{"from": role, "value": text} for role, text in pairs]


SYSTEM = {"role": "system", "content": "Be brief."}
CALL = assistant("", tool_calls=[{"type": "function", "function": FUNCTION}])
OPENAI_CALL = {"id": "c1", "type": "function", "function": FUNCTION | {"arguments": '{"a": 2}'}}
RESULT = {"role": "tool", "content": "4"}
PLAIN = [user("2 + 2?\n\nIn words."), assistant("Four.")]
TWO_TURNS = [SYSTEM, user("Hi"), assistant("Yes?"), *PLAIN]
AGENT = [PLAIN[0], CALL, RESULT, PLAIN[1]]


def calls(kind, source, **options):
    env = kind(qwen(), prompts=source, holdout=0, **options)
    return [(call.context, call.tokens) for call in env.written([0])[0].calls]


def wanted(messages, start=1, **variables):
    """Each assistant's turn from `start` on, by the template alone."""
    apply = functools.partial(qwen().tokenizer.apply_chat_template, tokenize=False, **variables)
    turns = [n for n, x in enumerate(messages) if n >= start and x["role"] == "assistant"]
    contexts = [apply(messages[:n], add_generation_prompt=True) for n in turns]
    said = [apply(messages[: n + 1])[len(x) : -1] for n, x in zip(turns, contexts, strict=True)]
    return [tuple(map(qwen().tokenizer.encode, pair)) for pair in zip(contexts, said, strict=True)]


def as_files(row):
    """The row in a list, in JSON Lines and in a table."""
    Path("a.jsonl").write_text(json.dumps(row))
    cells = {key: x if isinstance(x, str) else json.dumps(x) for key, x in row.items()}
    with Path("a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([cells, cells.values()])
    return [row], "a.jsonl", "a.csv"


PARTS = [{"type": "text", "text": "2 + 2?\n\n"}, {"type": "text", "text": "In words."}]
ALPACA = {"instruction": "2 + 2?", "input": "In words.", "output": "Four."}
NO_THINKING = {"enable_thinking": False}
DEMONSTRATIONS = {
    "alpaca": (ALPACA, PLAIN),
    "alpaca, no input": (ALPACA | {"instruction": PLAIN[0]["content"], "input": ""}, PLAIN),
    "dolly": ({"instruction": "2 + 2?", "context": "In words.", "response": "Four."}, PLAIN),
    "history": (ALPACA | {"system": "Be brief.", "history": [["Hi", "Yes?"]]}, TWO_TURNS, 4),
    "parts": ({"messages": [user(PARTS), assistant([{"type": "text", "text": "Four."}])]}, PLAIN),
    "ultrachat": ({"prompt": "Hi", "messages": TWO_TURNS}, TWO_TURNS),
    "weight": ({"messages": [*TWO_TURNS[:2], assistant("Yes?", weight=0), *PLAIN]}, TWO_TURNS, 4),
    "a number": ({"prompt": "2 + 2?", "completion": 4}, [user("2 + 2?"), assistant("4")]),
    "sharegpt": (
        {
            "conversations": sharegpt(
                *zip(
                    ["system", *["human", "gpt"] * 2],
                    [x["content"] for x in TWO_TURNS],
                    strict=True,
                )
            )
        },
        TWO_TURNS,
    ),
    "sharegpt's calls": (
        {
            "conversations": sharegpt(
                ("human", PLAIN[0]["content"]),
                ("function_call", json.dumps(FUNCTION)),
                ("observation", "4"),
                ("gpt", "Four."),
            )
        },
        AGENT,
    ),
    "openai's calls": (
        {"messages": [PLAIN[0], assistant(None, tool_calls=[OPENAI_CALL]), *AGENT[2:]]},
        AGENT,
    ),
    "only a call": (
        {"prompt": PLAIN[:1], "completion": [assistant(None, function_call=FUNCTION)]},
        AGENT[:2],
    ),
}


@pytest.mark.parametrize("name", DEMONSTRATIONS)
def test_a_demonstration_in_any_layout(name):
    row, *meaning = DEMONSTRATIONS[name]
    for source in as_files(row):
        assert calls(DemonstrationEnv, source) == wanted(*meaning)


def test_an_answer_in_a_column_of_another_name():
    for source in as_files({"Question": "2 + 2?\n\nIn words.", "Right Answer": "Four."}):
        columns = {"prompt_column": "Question", "completion_column": "Right Answer"}
        assert calls(DemonstrationEnv, source, **columns) == wanted(PLAIN)


def test_a_rows_tools_system_and_variables_are_shown_in_every_env():
    row = {"prompt": PLAIN[:1], "completion": "Four.", "system": "Be brief.", "tools": TOOLS}
    expected = wanted([SYSTEM, *PLAIN], tools=TOOLS, **NO_THINKING)
    for source in as_files(row | {"chat_template_kwargs": NO_THINKING}):
        assert calls(DemonstrationEnv, source, system="Be long.") == expected
        env = PromptEnv(qwen(), prompts=source, num_envs=1)
        assert env.reset()["observation"].tolist() == [expected[0][0]]
    options = {"chat_template_kwargs": {"tools": TOOLS, **NO_THINKING}}
    assert calls(DemonstrationEnv, [row | {"tools": None}], **options) == expected


def test_a_conversation_or_an_instruction_is_a_prompt_too():
    for row, messages in ((ALPACA, PLAIN), (DEMONSTRATIONS["sharegpt"][0], TWO_TURNS)):
        env = PromptEnv(qwen(), prompts=[row], num_envs=1)
        assert env.reset()["observation"].tolist() == [wanted(messages)[-1][0]]


WRONG = assistant("Five.")
WHOLE = {"chosen": TWO_TURNS, "rejected": [*TWO_TURNS[:-1], WRONG]}


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": TWO_TURNS[:-1], "chosen": PLAIN[1:], "rejected": [WRONG]},
        {"prompt": TWO_TURNS[:-1], "chosen": "Four.", "rejected": "Five."},
        WHOLE,
        WHOLE | {"prompt": "Hi"},
        WHOLE | {"chosen": [message | {"id": 7} for message in TWO_TURNS]},
        {
            "conversations": TWO_TURNS[:-1],
            "chosen": PLAIN[1:],
            "rejected": sharegpt(("gpt", "Five.")),
        },
    ],
)
def test_a_preference_in_any_layout(row):
    for source in as_files(row):
        assert calls(PreferenceEnv, source) == wanted(TWO_TURNS, 4) + wanted(WHOLE["rejected"], 4)


def test_two_whole_texts_share_their_start_and_get_no_template():
    found = calls(PreferenceEnv, [{"chosen": "The sky is blue.", "rejected": "The sky is black."}])
    texts = [[qwen().tokenizer.decode(tokens) for tokens in call] for call in found]
    assert texts == [["The sky is", f" {colour}.<|im_end|>"] for colour in ("blue", "black")]


def test_rows_that_are_too_long_or_have_no_answer_are_left_out_with_a_count(caplog):
    answers = ["b", "b " * 70, "", "b " * 9, "b " * 80]
    rows = [{"prompt": "a", "completion": answer} for answer in answers] + [{"messages": []}]
    env = DemonstrationEnv(tiny_lm(), prompts=rows, holdout=0)
    assert [prompt.place[:5] for prompt in env.prompts] == ["row 0", "row 3"]
    too_long, empty = caplog.messages
    assert too_long.startswith("leaving out 2 of 6 rows, for having more tokens")
    assert empty.startswith("leaving out 2 of 6 rows, for having no assistant's message")
    assert len(DemonstrationEnv(tiny_lm(), prompts=rows, holdout=0, max_length=10).prompts) == 1


@pytest.mark.parametrize(
    ("kind", "row", "message"),
    [
        (PromptEnv, {"prompt": "?", "image": "cat.png"}, "row 0 .* has 'image'"),
        (PromptEnv, {"prompt": [user([{"type": "image_url"}])]}, "part of type 'image_url'"),
        (PromptEnv, {"prompt": [user("?") | {"images": ["cat.png"]}]}, "message with 'images'"),
        (PromptEnv, {"prompt": [SYSTEM, user("?")], "system": "Be long."}, "another system"),
        (PromptEnv, {"prompt": "?", "tools": ["add"]}, "list of JSON schemas"),
        (PromptEnv, {"prompt": "?", "tools": "[{"}, "not valid JSON"),
        (PromptEnv, {"prompt": "?", "chat_template_kwargs": {"thinks": 1}}, "no variable 'thinks'"),
        (PromptEnv, {"prompt": "?", "chat_template_kwargs": {"thinking": 0}}, "'enable_thinking'"),
        (DemonstrationEnv, {"prompt": "?", "completion": "!", "label": False}, "`label` false"),
        (DemonstrationEnv, {"prompt": "?", "answer": "!"}, "'answer'.*set completion_column"),
        (DemonstrationEnv, {"messages": [user("?"), assistant("!", weight=0.5)]}, "not 0 or 1"),
        (DemonstrationEnv, {"messages": [user("?"), assistant("", tool_calls=[{}])]}, "malformed"),
        (DemonstrationEnv, {"messages": sharegpt(("gtp", "!")) + PLAIN}, "the role 'gtp'"),
        (PreferenceEnv, {"prompt": "?", "chosen": "!"}, "has no 'rejected'"),
        (PreferenceEnv, {"question": "?", "chosen": "It is", "rejected": "It was"}, "'question'"),
        (PreferenceEnv, {"chosen": "Yes", "rejected": "No"}, "share no prompt"),
        (PreferenceEnv, WHOLE | {"prompt": "Bye"}, "not the one that its answers start with"),
        (PreferenceEnv, {"chosen": TWO_TURNS, "rejected": [SYSTEM, *PLAIN]}, "must start with an"),
    ],
)
def test_what_cannot_be_honoured_is_refused(kind, row, message):
    with pytest.raises(UsageError, match=message):
        kind(qwen(), prompts=[row])


def test_a_stored_run_is_warned_once_of_a_fault_in_every_row(caplog):
    rows = [{"prompt": "a", "image": "cat.png"}] * 12
    with Sources(tolerated=set()).in_use():
        env = PromptEnv(tiny_lm(), prompts=rows, max_new_tokens=1, holdout=0)
    assert (len(env.prompts), caplog.text.count("has 'image'")) == (12, 1)


def test_a_model_with_no_template_refuses_a_rows_system_text():
    with pytest.raises(UsageError, match=r"cannot be shown `system`.*no chat template"):
        PromptEnv(tiny_lm(), prompts=[{"prompt": "a", "system": "b"}], max_new_tokens=1)
