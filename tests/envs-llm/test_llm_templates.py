"""Random conversations through every chat template that TRL ships, and SmolLM2's own."""

import functools
import itertools
import json
import random
import re

import pytest
import torch
import transformers
from llm_models import TEMPLATES, Scripted, smol_tokenizer, tiny_model
from thorough import THOROUGH
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from rl_core import UsageError
from rl_envs_llm import CausalLM, PromptEnv
from rl_envs_llm._finetune.demonstrations import DemonstrationEnv

NAMES = ["SmolLM2's own", *sorted(path.stem for path in TEMPLATES.glob("*.jinja"))]
SAVED = ("SmolLM2's own", "gptoss", "glm4moe", "phi3_5")  # without --thorough
# What ends an answer and what ends a call, as read from each family's template.
ENDS = {
    "cohere": ["<|END_OF_TURN_TOKEN|>"],
    "deepseek": ["<\uff5cend\u2581of\u2581sentence\uff5c>"],
    "gemma4|diffusion_gemma": ["<turn|>", "<|tool_response>"],
    "gemma": ["<end_of_turn>"],
    "glm": ["<|user|>", "<|observation|>"],
    "gptoss": ["<|return|>", "<|call|>"],
    "idefics|smolvlm": ["<end_of_utterance>"],
    "inkling": ["<|content_model_end_sampling|>"],
    "laguna": ["</assistant>"],
    "llama": ["<|eot_id|>"],
    "mistral|tinyllama": ["<|eos|>"],
    "muse": ["<|eot|>"],
    "olmo": ["<|eos|>", "<|im_end|>"],
    "phi3|phi4_mini": ["<|end|>"],
    "": ["<|im_end|>"],
}
NEEDS_PARTS = r"idefics|llava|smolvlm(_training)?$"  # they show no content that is a string
WORD = re.compile(r"[a-z]+\d+z")


@functools.cache
def model():
    return tiny_model("llama", vocab_size=400, max_position_embeddings=10_000, num_hidden_layers=1)


def language_model(name):
    """A base model: its tokenizer has bytes and the template's tags, and an EOS of its own."""
    text = smol_tokenizer().chat_template
    text = text if name == NAMES[0] else (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    tags = {*re.findall(r"<[^<>\s'\"]+>|\[/?[A-Z_]+\]", text), *ends_of(name)}
    backend.add_tokens([AddedToken(x, special="|" in x, normalized=False) for x in sorted(tags)])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|eos|>", bos_token="<|bos|>", chat_template=text
    )
    model().generation_config.eos_token_id = tokenizer.eos_token_id
    return CausalLM(model(), tokenizer=tokenizer)


def ends_of(name):
    return next(ends for family, ends in ENDS.items() if re.match(family, name))


def random_row(draw, *, system, tools, reasoning):
    """Each field has a word of its own, such as "said3z", by which to find it in any text."""
    numbers = iter(range(1000))

    def word(kind):
        return f"{kind}{next(numbers)}z"

    def assistant(**fields):
        if reasoning and draw.random() < 0.5:
            fields["reasoning_content"] = word("thought")
        elif reasoning and fields["content"]:
            fields["content"] = f"<think>\n{word('thought')}\n</think>\n\n{fields['content']}"
        return {"role": "assistant", **fields}

    messages = [{"role": "system", "content": word("rule")}] * system
    for turn in range(draw.randint(2, 3)):
        messages.append({"role": "user", "content": f"Tell me {word('asked')}."})
        if tools and (turn == 0 or draw.random() < 0.4):
            function, name = {"name": "find", "arguments": {"key": word("key")}}, f"call0000{turn}"
            call = {"type": "function", "id": name, "function": function}
            messages.append(assistant(content="", tool_calls=[call]))
            reply = {"role": "tool", "name": "find", "tool_call_id": name, "content": word("found")}
            messages.append(reply)
        messages.append(assistant(content=f"It is {word('said')}."))
    key = {"type": "string", "description": "What to find."}
    parameters = {"type": "object", "properties": {"key": key}, "required": ["key"]}
    schema = {"name": "find", "description": word("offer"), "parameters": parameters}
    return {"messages": messages, "tools": [{"type": "function", "function": schema}] * tools}


def words(value):
    return {
        *WORD.findall(value if isinstance(value, str) else json.dumps(value).replace("\\n", " "))
    }


def render(lm, row, count, **flags):
    return lm.tokenizer.apply_chat_template(
        row["messages"][:count], tools=row["tools"] or None, **{"tokenize": False, **flags}
    )


def can_show(lm, row):
    """Whether each message stands in the text that ends with it, after the prompt for it."""
    try:
        for count, message in enumerate(row["messages"]):
            if message["role"] != "assistant":
                continue
            asking, whole = (
                render(lm, row, count, add_generation_prompt=True),
                render(lm, row, count + 1),
            )
            earlier = {
                x for x in words([row["tools"], row["messages"][:count]]) if "thought" not in x
            }
            if not (whole.startswith(asking) and earlier <= words(asking)):
                return False
            has_no_room = "thought" in str(message) and asking.rstrip().endswith("</think>")
            if has_no_room or not words(message) <= words(whole):
                return False
    except Exception:
        return False
    return True


def check_demonstration(lm, name, row):
    """Returns the calls; or None, if the row is refused."""
    try:
        (episode,) = DemonstrationEnv(lm, prompts=[row], holdout=0).written([0])
    except UsageError as error:
        assert not can_show(lm, row), error  # noqa: PT017
        return None
    turns = [n for n, message in enumerate(row["messages"]) if message["role"] == "assistant"]
    for count, call in zip(turns, episode.calls, strict=True):
        flags = {"add_generation_prompt": True, "tokenize": True, "return_dict": False}
        assert call.context == render(lm, row, count, **flags)
        context, said, end = map(
            lm.tokenizer.decode, (call.context, call.tokens[:-1], call.tokens[-1:])
        )
        earlier = words([row["tools"], row["messages"][:count]])
        assert {x for x in earlier if "thought" not in x} <= words(context)
        assert words(said) == words(row["messages"][count])
        assert end in ends_of(name)
        assert not any(tag in said for tag in (*ends_of(name), "<|eos|>"))
        assert (
            (context[-20:] + said).count("<think>")
            <= said.count("</think>") + context[-20:].count("</think>")
            <= 1
        )
        whole = render(lm, row, count + 1) + end
        # Some templates would put an empty thought before one that is written in tags.
        if (
            whole.startswith(context)
            and can_show(lm, row)
            and whole[len(context) :].count("</think>") < 2
        ):
            assert whole.startswith(context + said + end)
    return episode.calls


def check_generate_stops(generating, call):
    """It is made to say the turn's end and then more, and must stop at neither more nor less."""
    script = [*call.tokens[-2:], 5, 5]
    output = generating.generate(
        torch.tensor([[5]]),
        max_new_tokens=4,
        pad_token_id=0,
        prefix_allowed_tokens_fn=lambda _, tokens: [script[len(tokens) - 1]],
    )
    assert output[0, 1:].tolist() == call.tokens[-2:]
    assert {*generating.generation_config.eos_token_id}.isdisjoint(call.tokens[:-1])


def check_playing(lm, row, calls):
    """A model that says the demonstration's turns, and gets its replies, is shown the same."""
    first = next(n for n, message in enumerate(row["messages"]) if message["role"] == "assistant")
    replies = iter(row["messages"][first + 1 :: 2])

    class Replies:
        def step(self, text):
            reply = next(replies, None)
            return reply and reply["content"], 0, reply is None

    env = PromptEnv(
        lm, prompts=[row["messages"][:first]], environment=Replies, num_envs=1, holdout=0
    )
    (episode,) = env.play(Scripted(lm, [call.tokens for call in calls]))
    played = {"messages": row["messages"][:first] + episode.turns, "tools": []}
    assert [call.tokens for call in episode.calls] == [call.tokens for call in calls]
    for number, call in enumerate(episode.calls):
        flags = {"add_generation_prompt": True, "tokenize": True, "return_dict": False}
        assert call.context == render(lm, played, first + 2 * number, **flags)


@pytest.mark.parametrize("name", NAMES)
def test_each_call_is_what_the_template_gives_or_the_row_is_refused(name, tmp_path):
    lm, draw = language_model(name), random.Random(name)
    plain = random_row(draw, system=False, tools=False, reasoning=False)
    calls = check_demonstration(lm, name, plain)
    assert (calls is None) == bool(re.match(NEEDS_PARTS, name))
    if calls is None:
        return
    check_playing(lm, plain, calls)
    last_calls = {calls[-1].tokens[-1]: calls[-1]}
    kinds = [*itertools.product([False, True], repeat=3)] * 2
    for system, tools, reasoning in (
        kinds if THOROUGH else [(True, True, False), (False, False, True)]
    ):
        row = random_row(draw, system=system, tools=tools, reasoning=reasoning)
        last_calls |= {x.tokens[-1]: x for x in check_demonstration(lm, name, row) or ()}
    generating = lm.model
    if THOROUGH or name in SAVED:
        lm.export(tmp_path / "saved")
        generating = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    for call in last_calls.values():
        check_generate_stops(generating, call)


def calls_of(name, *messages, **columns):
    lm, row = language_model(name), {"messages": list(messages), **columns}
    (episode,) = DemonstrationEnv(lm, prompts=[row], holdout=0).written([0])
    return [[*map(lm.tokenizer.decode, (x.context, x.tokens))] for x in episode.calls]


ASK = {"role": "user", "content": "Why?"}
THINKS = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nSo."}


@pytest.mark.parametrize("name", ["deepseek_r1_distill", "deepseek_r1_distill_v2", "qwen3"])
def test_reasoning_is_learnt_in_its_own_turn_and_gone_from_later_ones(name):
    (context, said), (later, _) = calls_of(name, ASK, THINKS, ASK, THINKS)
    assert (context + said).endswith(f"<think>\nHm.\n</think>\n\nSo.{ends_of(name)[0]}")
    assert (context + said).count("<think>") == 1
    assert "So." in later
    assert "Hm." not in later


CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}]}


@pytest.mark.parametrize(
    ("name", "messages", "columns", "message"),
    [
        (NAMES[0], [ASK, CALL], {}, "does not show the tool calls of the assistant's"),
        (NAMES[0], [ASK, THINKS], {"tools": [{"name": "f"}]}, "does not show the tools in row 0"),
        (NAMES[0], [ASK, THINKS | {"reasoning": "Hm."}], {}, "an answer's reasoning"),
        ("laguna_v3", [ASK, THINKS], {}, "an answer's reasoning"),
        ("phi3", [ASK, {"role": "tool", "content": "Why?"}, THINKS], {}, "content of the tool's"),
        ("llama3_1", [ASK, CALL | {"content": "Wait."}], {}, "content of the assistant's"),
        ("qwen3", [ASK | {"name": "Ann"}, THINKS], {}, "name of the user's"),
        ("qwen3", [ASK, THINKS], {"chat_template_kwargs": {"enable_thinking": False}}, "must fit"),
    ],
)
def test_what_a_template_leaves_out_is_named(name, messages, columns, message):
    with pytest.raises(UsageError, match=message):
        calls_of(name, *messages, **columns)


def test_a_system_message_that_a_later_turn_would_lose_is_named():
    """Mistral's templates show it only while the last message is the user's."""
    lm = language_model("qwen2_5")
    lm.tokenizer.chat_template = (
        "{% if messages[-1].role == 'tool' %}{% set messages = messages[1:] %}{% endif %}"
        + lm.tokenizer.chat_template
    )
    row = random_row(random.Random(0), system=True, tools=True, reasoning=False)
    with pytest.raises(UsageError, match="does not show the content of the system's message"):
        DemonstrationEnv(lm, prompts=[row], holdout=0).written([0])
