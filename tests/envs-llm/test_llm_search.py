import itertools
import json
import math

import pytest
import torch
from llm_models import distilgpt2, plain_log_prob, save_tiny, tiny_lm

from rl_core import UsageError
from rl_core._cli import main
from rl_envs_llm import PrefixForest, beam_search, best_of_n, mcts


@pytest.fixture(scope="module")
def lm():
    return tiny_lm("sliding")


def compare_with_generate(lm, prompt, **settings):
    inputs = lm.tokenizer(prompt, return_tensors="pt", return_token_type_ids=False)
    theirs = lm.model.generate(
        **inputs,
        **settings,
        do_sample=False,
        num_return_sequences=settings["num_beams"],
        return_dict_in_generate=True,
        output_scores=True,
        pad_token_id=lm.tokenizer.eos_token_id,
    )
    ours = beam_search(lm, prompt, **settings).chains
    start, lengths = inputs["input_ids"].shape[1], (theirs.beam_indices >= 0).sum(1).tolist()
    wanted = [x[start : start + n] for x, n in zip(theirs.sequences.tolist(), lengths, strict=True)]
    assert [chain.tokens for chain in ours] == wanted
    assert [x.score for x in ours] == pytest.approx(theirs.sequences_scores.tolist(), abs=1e-4)
    return ours


@pytest.mark.parametrize(
    ("prompt", "settings"),
    [
        ("The meaning of life is", {"num_beams": 4}),
        ("She said", {"num_beams": 3, "eos_token_id": [13, 11], "length_penalty": 0.5}),
    ],
)
def test_beam_search_equals_generate_on_distilgpt2(prompt, settings):
    compare_with_generate(distilgpt2(), prompt, max_new_tokens=8, **settings)


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [-1.0, 0.0, 1.0, 2.0])
def test_so_it_does_where_chains_end_early(lm, early_stopping, length_penalty):
    options = {"early_stopping": early_stopping, "length_penalty": length_penalty}
    chains = [
        chain
        for prompt, beams in (("a", 2), ("b c d e f", 3))
        for chain in compare_with_generate(
            lm, prompt, num_beams=beams, max_new_tokens=8, eos_token_id=[0, 5, 9], **options
        )
    ]
    assert length_penalty > 1 or any(len(chain.tokens) < 8 for chain in chains)


def test_one_beam_is_greedy_decoding(lm):
    for token in range(2, 12):
        options = {"max_new_tokens": 8, "eos_token_id": [0, 5, 9]}
        greedy = lm.model.generate(torch.tensor([[token]]), **options, pad_token_id=0)
        (chain,) = beam_search(lm, lm.tokenizer.decode(token), num_beams=1, **options).chains
        assert chain.tokens == greedy[0, 1:].tolist()


@pytest.mark.parametrize("search", [best_of_n, mcts])
def test_each_prefix_is_computed_once(lm, search):
    result = search(lm, "a b c", max_new_tokens=6)
    prefixes = {tuple(x.tokens[:n]) for x in result.chains for n in range(1, len(x.tokens))}
    assert result.tokens_computed == 3 + len(prefixes)
    assert len(result.forest) == 3 + len(prefixes) + len(result.chains)
    for chain in result.chains:
        plain = plain_log_prob(lm.model, [2, 3, 4], chain.tokens).sum().item()
        assert chain.log_prob == pytest.approx(plain, abs=1e-4)
        assert chain.score == pytest.approx(plain / len(chain.tokens), abs=1e-4)
        assert result.forest.path(chain.id)[0].tolist() == [2, 3, 4, *chain.tokens]


@pytest.mark.parametrize("search", [beam_search, mcts])
def test_a_small_cache_costs_time_and_changes_nothing_else(lm, search):
    options = {"max_new_tokens": 8, **({"parallel": 1} if search is mcts else {})}
    roomy, tight = (search(lm, "a b", cache_mb=size, **options) for size in (1, 0.006))
    assert [x.tokens for x in tight.chains] == [x.tokens for x in roomy.chains]
    assert tight.peak_cache_bytes <= 0.006 * 2**20 < roomy.peak_cache_bytes
    assert tight.tokens_computed > roomy.tokens_computed


def test_enough_simulations_try_every_completion_once(lm):
    result = mcts(lm, "a", simulations=1000, branching=12, max_new_tokens=2, parallel=16)
    every = [[0], *map(list, itertools.product(range(1, 12), range(12)))]
    assert sorted(chain.tokens for chain in result.chains) == every
    assert result.forest.lookup(result.root)["visits"] == len(every)
    assert sum(math.exp(chain.log_prob) for chain in result.chains) == pytest.approx(1, abs=1e-4)


def test_a_reward_steers_the_search(lm):
    def count(completion):
        return completion.count("i")

    options = {"max_new_tokens": 5, "reward": count}
    likeliest = beam_search(lm, "a", num_beams=24, max_new_tokens=5).chains[0]
    assert beam_search(lm, "a", num_beams=24, **options).chains[0].score > count(likeliest.text)
    guided = mcts(lm, "a", simulations=80, branching=12, **options).chains
    blind = mcts(lm, "a", simulations=80, branching=12, max_new_tokens=5, reward=lambda: 0).chains
    assert sum(x.score for x in guided) > 1.5 * sum(count(x.text) for x in blind)


def test_best_of_n_repeats_by_seed_and_counts_every_sample(lm):
    first, again, other = (best_of_n(lm, "a", n=70, max_new_tokens=2, seed=x) for x in (1, 1, 2))
    assert first.chains == again.chains != other.chains
    assert first.forest.lookup([x.id for x in first.chains])["visits"].sum() == 70
    assert [x.score for x in first.chains] == sorted((x.score for x in first.chains), reverse=True)


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (" ", {}, "is empty"),
        ("a " * 60, {}, "has 60 tokens.*context of 64.*lower max_new_tokens to 4"),
        ("a", {"cache_mb": 0.001}, "raise cache_mb"),
        ("a", {"reward": lambda: math.nan}, "returned nan"),
        ("a", {"max_tokens": 3}, "Did you mean 'max_new_tokens'"),
    ],
)
def test_mistakes_are_named(lm, prompt, options, message):
    with pytest.raises(UsageError, match=message):
        beam_search(lm, prompt, **options)


def test_the_command(tmp_path, capsys):
    command = ["search", "--model", save_tiny(tmp_path / "model"), "--max-new-tokens", "3"]
    saved = tmp_path / "forest"
    assert (
        main([*command, "--prompt", "a", "--method", "mcts", "--json", "--save", str(saved)]) == 0
    )
    report, forest = json.loads(capsys.readouterr().out), PrefixForest.load(saved)
    best = report["chains"][0]
    assert forest.path(int(best["id"]))[0].tolist() == [2, *best["tokens"]]
    assert len(report["nodes"]) == len(forest) - 1

    assert main([*command, "--prompt", "a [red]b[/red] \x1b[2J :smile:"]) == 0
    shown = capsys.readouterr().out
    assert shown.startswith("'a [red]b[/red] \\x1b[2J :smile:'\n")
    assert all(f"#{rank}" in shown for rank in (1, 2, 3, 4))

    assert main([*command, "--prompt", "a", "--simulations", "3"]) == 2
    assert "goes with --method mcts" in capsys.readouterr().err
    assert main([*command, "--prompt", "a", "--device", "cuda:99"]) == 2
    assert "no such device" in capsys.readouterr().err
