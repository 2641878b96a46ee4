import json
from pathlib import Path

import pytest

from rl_bench import _measure
from rl_bench._measure import Row, measure

PLUGIN = """
    def missing():
        import no_such_peer

    def same(ours, theirs):
        assert ours == theirs, "they differ"

    def rows():
        return {
            "alone [b]": lambda: {"ours": int, "peer": missing},
            "right": lambda: {"ours": int, "peer": lambda: {"Peer": int}, "check": same},
            "wrong": lambda: {"ours": int, "peer": lambda: {"Peer": str}, "check": same},
            "cannot run": missing,
        }

    @hookimpl
    def rl_components():
        return [Component("benchmark", "mine", "mine:rows")]
"""


def test_sides_alternate_and_the_fastest_peer_counts(monkeypatch):
    calls, clock = [], [0.0]
    monkeypatch.setattr(_measure.time, "perf_counter", lambda: clock[0])

    def side(name, seconds, work):
        def run():
            calls.append(name)
            clock[0] += seconds
            return work

        return run

    peers = {"slow": side("s", 9, 1), "fast": side("f", 6, 2)}
    row = Row(ours=side("o", 1, 1), peer=lambda: peers, work=float)
    result = measure(row, rounds=2, seconds=1)
    assert "".join(calls) == "osf" + "osf" + "fso"
    assert (result["peer"], result["ratio"]) == ("fast", 3)


def test_a_plugins_rows_are_checked_and_what_cannot_run_is_listed(install, cli):
    install("mine", PLUGIN)
    result = cli("bench", "run", "--quick", "--filter", "^mine/", "--out", "out.json")
    report = json.loads(Path("out.json").read_text())
    assert [row["status"] for row in report["rows"]] == ["ok", "ok", "failed", "skipped"]
    assert result.status == 1
    assert "mine/wrong: AssertionError: they differ" in result.out
    assert "mine/alone [b]: no peer: No module named 'no_such_peer'" in result.out
    assert report["versions"]["torch"]


@pytest.mark.parametrize(
    "row", ["gae 1x512$", "td-lambda 1x512, per", "a2c, TorchRL", "ppo, shared", "ppo/8 envs$"]
)
def test_our_rows_give_the_peers_answer(cli, monkeypatch, row):
    monkeypatch.setattr("rl_bench._rows.ppo.BATCHES", 1)
    assert cli("bench", "run", "--quick", "--filter", row, "--out", "out.json").status == 0
    (result,) = json.loads(Path("out.json").read_text())["rows"]
    assert result["peer"].startswith(("TorchRL", "Stable-Baselines3"))


def test_a_filter_that_matches_nothing(cli):
    assert "no row matches" in cli("bench", "run", "--filter", "zzzz").err
    assert "not a regular expression" in cli("bench", "run", "--filter", "(").err
