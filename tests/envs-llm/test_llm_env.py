import random

import pytest
import torch
import transformers
from llm_models import (
    DISTILGPT2,
    byte_fallback_tokenizer,
    word_piece_tokenizer,
    word_tokenizer,
)
from tensordict import TensorDict

import rl_core
from rl_core import UsageError, step_mdp
from rl_envs_llm import LLMHashingEnv


@pytest.fixture(scope="module")
def gpt2():
    return transformers.AutoTokenizer.from_pretrained(DISTILGPT2)


def start(env, tokens):
    tokens = torch.as_tensor(tokens)
    return env.reset(TensorDict(observation=tokens, batch_size=tokens.shape[:-1]))


def step(env, td, action):
    return env.step(td.copy().set("action", torch.as_tensor(action).unsqueeze(-1)))


def test_prompts_of_different_lengths(gpt2):
    env = LLMHashingEnv(tokenizer=gpt2)
    td = env.make_tensordict(["Hi", "One two three"])
    assert td["attention_mask"].tolist() == [[False, False, True], [True] * 3]
    after = step(env, td, [0, 13])["next"]
    assert after["text"] == ["Hi!", "One two three."]
    alone = env.make_tensordict("Hi!")
    assert (alone["text"], alone.batch_size) == ("Hi!", ())
    assert after["hashing"][0] == alone["hashing"]
    assert env.observation_spec.is_in(alone)
    assert step(env, alone, 0)["next", "text"] == "Hi!!"


def test_one_state_can_be_stepped_many_times():
    env = LLMHashingEnv(tokenizer=word_tokenizer())
    td = env.make_tensordict(["a b"])
    first, second, again = (step(env, td, [x])["next"] for x in (2, 3, 2))
    assert first["hashing"] == again["hashing"] != second["hashing"]
    assert (td["text"], second["text"]) == (["a b"], ["a b b"])


def test_eos_terminates_the_limit_truncates_and_an_ended_row_stays():
    env = LLMHashingEnv(10, eos_token_id=9, max_length=4, reward=lambda completion_ids: 7)
    td, steps = start(env, [[1], [1]]), []
    for action in ([5, 5], [9, 5], [9, 5]):
        steps.append(step(env, td, action))
        td = step_mdp(steps[-1])

    def over_time(*key):
        return torch.cat([x[key] for x in steps], 1).long().tolist()

    assert over_time("mask") == [[1, 1, 0], [1, 1, 1]]
    assert over_time("next", "terminated") == [[0, 1, 1], [0, 0, 0]]
    assert over_time("next", "truncated") == [[0, 0, 0], [0, 0, 1]]
    assert over_time("next", "reward") == [[0, 7, 0], [0, 0, 7]]
    assert td["hashing"][0] == start(env, [1, 5, 9])["hashing"]


def test_eos_is_the_tokenizers_unless_it_is_turned_off():
    for options, ends in (({}, True), ({"eos_token_id": None}, False)):
        env = LLMHashingEnv(tokenizer=word_tokenizer(), **options)
        assert step(env, env.make_tensordict("a"), 0)["next", "done"].item() is ends


def test_a_rollout_restarts_only_the_rows_that_ended():
    env = rl_core.make("env", "llm-hashing", tokenizer=word_tokenizer(), max_length=4)
    out = rl_core.rollout(
        env,
        3,
        lambda td: td.set("action", torch.full((2, 1), 4)),
        tensordict=env.make_tensordict(["a", "a b"]),
        break_when_any_done=False,
    )
    assert out[:, 2]["next", "text"] == ["a c c c", "a b c"]
    assert rl_core.rollout(env, 1, tensordict=env.make_tensordict(["a"] * 3)).shape == (3, 1)


def test_other_keys_and_two_batch_axes():
    env = LLMHashingEnv(tokenizer=word_tokenizer(), observation_key=("in", "ids"), text_key="s")
    td = env.reset(TensorDict({("in", "ids"): torch.arange(2, 8).view(2, 3, 1)}, [2, 3]))
    after = step(env, td, torch.full((2, 3), 2))["next"]
    assert after["s"] == [["a a", "b a", "c a"], ["d a", "e a", "f a"]]
    assert env.observation_spec.is_in(after)


@pytest.mark.parametrize("kind", ["byte-level", "byte fallback", "word pieces"])
def test_text_equals_decoding_the_whole_chain(kind, gpt2):
    draw, wide = random.Random(0), ["é", "語", "😀", "🧑‍🚀", "\ufffd", " a"]
    if kind == "byte-level":
        tokenizer, parts = gpt2, [gpt2.encode(x) for x in [*wide, " n't", "<|endoftext|>"]]
    elif kind == "byte fallback":
        tokenizer = byte_fallback_tokenizer()
        parts = [list(x.encode()) for x in wide] + [[x] for x in range(256, 261)]
    else:
        tokenizer = word_piece_tokenizer()
        parts = [[x] for x in range(13)] + [[4, 5, 6], [7, 7, 7]]
    chains = []
    for _ in range(100):  # whole characters, and some that are cut short
        picks = (draw.choice(parts)[: draw.choice([1, *[99] * 6])] for _ in range(40))
        chains.append([token for pick in picks for token in pick][:40])
    chains = torch.tensor(chains)
    env = LLMHashingEnv(tokenizer=tokenizer, eos_token_id=None)
    td = start(env, chains[:, :1])
    for length in range(2, 41):
        td = step_mdp(step(env, td, chains[:, length - 1]))
        assert td["text"] == tokenizer.batch_decode(chains[:, :length])


def test_a_step_decodes_only_the_end_of_a_long_chain(gpt2):
    class Counting:
        decoded = 0

        def decode(self, tokens):
            self.decoded += len(tokens)
            return gpt2.decode(tokens)

    tokenizer = Counting()
    env = LLMHashingEnv(len(gpt2), tokenizer=tokenizer)
    td = start(env, gpt2.encode("Some words. " * 300))
    tokenizer.decoded = 0
    for token in gpt2.encode("語😀"):
        td = step_mdp(step(env, td, token))
    assert td["text"] == "Some words. " * 300 + "語😀"
    assert tokenizer.decoded < 200


def test_added_tokens_are_inside_the_vocabulary_and_the_next_is_not():
    tokenizer = word_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    env = LLMHashingEnv(tokenizer=tokenizer)
    td = env.make_tensordict(["a", "b"])
    assert step(env, td, [2, 12])["next", "text"][1] == "b <pad>"
    for token in (-1, 13):
        with pytest.raises(ValueError, match=f"action of row 1 has the token {token}, outside"):
            step(env, td, [2, token])
        with pytest.raises(ValueError, match=f"prompt of row 1 has the token {token}, outside"):
            start(env, [[2], [token]])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda env: env.make_tensordict(["a", ""]), "prompt of row 1 is empty"),
        (lambda env: env.make_tensordict(["a", " "]), "prompt of row 1 is empty"),
        (lambda env: env.make_tensordict(["a", "a b c"]), "row 1 has 3 tokens.*max_length = 3"),
        (lambda env: env.reset(), "reset needs prompts"),
        (lambda env: start(env, [1.0]), "must be integers"),
        (lambda env: step(env, env.make_tensordict(["a"]), [[1]]), r"expected \[1, 1\]"),
        (lambda env: step(env, TensorDict(observation=[1]), 1), "needs a state from reset"),
        (lambda env: LLMHashingEnv(), "vocab_size or a tokenizer"),
        (lambda env: LLMHashingEnv(5, reward=lambda completion: 1), "with no tokenizer"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(UsageError, match=message):
        mistake(LLMHashingEnv(tokenizer=word_tokenizer(), max_length=3))


def test_a_bad_reward_is_named_with_its_row():
    env = LLMHashingEnv(tokenizer=word_tokenizer(), reward=lambda prompt: 1 / (prompt != "b"))
    with pytest.raises(UsageError, match=r"ZeroDivisionError.*chain of row 1"):
        step(env, env.make_tensordict(["b", "b", "a"]), [2, 0, 0])
