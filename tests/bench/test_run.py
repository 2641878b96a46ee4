import json
import re
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

import rl_core
import rl_train
from rl_bench._harness import defaults, over_seeds, timing
from rl_bench._harness.side import find_rows
from rl_bench._harness.timing import Row, measure, peak_bytes
from rl_bench._results import charts
from rl_bench._rows import compiled, robots
from rl_bench._rows.tracking import Tracking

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
    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])

    def side(name, seconds, work):
        def run():
            calls.append(name)
            clock[0] += seconds
            return work

        return run

    peers = {"slow": side("s", 9, 1), "fast": side("f", 6, 2)}
    row = Row(ours=side("o", 1, 1), peer=lambda: peers, work=float)
    monkeypatch.setattr(timing, "_PATIENCE", 99)
    monkeypatch.setattr(timing, "peak_bytes", lambda side, device: side())
    result = measure(row, rounds=2, seconds=1)
    assert "".join(calls) == "osf" + "osf" + "fso" + "of"  # the answers, two rounds, the memory
    assert (result["peer"], result["ratio"]) == ("fast", 3)


def test_a_plugins_rows_are_checked_and_what_cannot_run_is_listed(install, cli):
    install("mine", PLUGIN)
    result = cli("bench", "run", "--quick", "--filter", "^mine/", "--out", "out.json")
    report = json.loads(Path("out.json").read_text())
    assert [row["status"] for row in report["rows"]] == ["ok", "ok", "failed", "skipped"]
    assert result.status == 1
    assert "mine/wrong: AssertionError: they differ" in result.out
    assert "mine/alone [b]: no peer: No module named 'no_such_peer'" in result.out
    assert "Rows: 4. Not run: 2." in result.out
    assert report["versions"].keys() >= {"torch", "sb3-contrib", "rsl-rl-lib"}
    assert report["hardware"]["device"] == "cpu"
    assert cli("bench", "show", "out.json").out == result.out


ROWS = [
    *("gae 1x512$", "td-lambda 1x512, per", "a2c, TorchRL", "ppo, shared", "ppo/8 envs$"),
    *("offpolicy/iql$", "populate, tensor", "sample, memmap, slice", "MLP, batch 32"),
    *("step-mdp/nested, no flag", "rollouts/CartPole-v1, transformed"),
]


@pytest.mark.parametrize("row", ROWS)
def test_our_rows_give_the_peers_answer(cli, monkeypatch, row):
    monkeypatch.setattr("rl_bench._rows.ppo.BATCHES", 1)
    assert cli("bench", "run", "--quick", "--filter", row, "--out", "out.json").status == 0
    (result,) = json.loads(Path("out.json").read_text())["rows"]
    assert result["peer"].startswith(("TorchRL", "Stable-Baselines3"))


def test_a_row_is_timed_alone_if_its_peer_lacks_an_extra():
    row = Row(ours=int, peer=lambda: rl_core.import_extra("no_such_peer", "no-such-peer"))
    assert "no peer: no_such_peer is not" in measure(row, rounds=1, seconds=0)["note"]


@pytest.mark.parametrize("name", ["PPO, recurrent", "DQN"])
def test_a_compiled_row_has_the_network_and_the_loss_that_its_peers_have(name, monkeypatch):
    from rl_bench._harness import sb3

    recipe, changes, _ = compiled._WORKLOADS[name]
    changes = changes | {"compile": False}
    with rl_train.Trainer(recipe, out="run", overrides=changes, quiet=True) as trainer:
        recipe, ours = trainer.run.recipe, trainer.run.components["module"]
    assert not recipe["module"]["normalize_observations"]
    assert not recipe["loss"].get("double_dqn")
    model = sb3.make_agent(recipe, sb3.make_env(recipe, 1))
    theirs = getattr(model, "q_net", model.policy)
    sizes = [sorted(x.numel() for x in each.parameters()) for each in (ours, theirs)]
    assert sizes[0] == sizes[1]

    monkeypatch.setattr(tempfile, "tempdir", str(Path.cwd()))
    compiled._going_on(model, 0, int)()
    assert not list(Path().glob("SB3*")), "the peer was timed making a folder for its logs"


def test_rsl_rl_has_a_fused_optimiser_as_the_other_peers_have():
    runner = robots.rsl_rl_runner(Tracking(4), [8])
    assert all(group["fused"] for group in runner.alg.optimizer.param_groups)


def test_a_filter_that_matches_nothing(cli):
    assert "no row matches" in cli("bench", "run", "--filter", "zzzz").err
    assert "not a regular expression" in cli("bench", "run", "--filter", "(").err
    assert "no such device" in cli("bench", "run", "--device", "meta").err
    assert "cannot write" in cli("bench", "run", "--out", "absent/out.json").err


def test_a_benchmark_gets_the_device_or_is_listed_as_bound_to_the_cpu(install):
    source = """
        def anywhere(device="cpu"):
            return {"row": lambda: {"on": device}}

        def here():
            return {"row": dict}

        @hookimpl
        def rl_components():
            return [Component("benchmark", x, f"mine:{x}") for x in ("anywhere", "here")]
    """
    install("mine", source)
    rows = find_rows("cuda:1", ["anywhere", "here"])
    assert rows["anywhere/row"]() == {"on": "cuda:1"}
    with pytest.raises(ValueError, match="only on a CPU"):
        rows["here/row"]()


def test_a_narrow_terminal_cuts_no_digit(cli, monkeypatch):
    file = Path(__file__).with_name("stored_results") / "format-1-rows.json"
    wide = cli("bench", "show", file).out
    monkeypatch.setenv("COLUMNS", "30")
    assert cli("bench", "show", file).out == wide


def test_an_interrupted_run_keeps_its_rows(install, cli):
    install("mine", PLUGIN.replace("import no_such_peer", "raise KeyboardInterrupt"))
    result = cli("bench", "run", "--quick", "-k", "^mine/(right|cannot)", "--out", "out.json")
    assert result.status == 130
    assert [x["name"] for x in json.loads(Path("out.json").read_text())["rows"]] == ["mine/right"]


@pytest.mark.parametrize("stop", [KeyboardInterrupt, RuntimeError])
def test_runs_at_once_keep_what_is_done_and_begin_no_more_after_a_stop(monkeypatch, stop):
    """The first run stops while the third is under way."""
    futures, begun, kept, third = [], [], [], threading.Event()

    class Pool(ThreadPoolExecutor):
        def submit(self, *arguments):
            futures.append(super().submit(*arguments))
            return futures[-1]

    monkeypatch.setattr(over_seeds, "ProcessPoolExecutor", lambda jobs, _: Pool(jobs))

    def run(number):
        begun.append(number)
        if number == 2:
            third.set()
            wait(futures[:1], 10)
        if number == 0 and third.wait(10):
            raise stop
        return number

    with pytest.raises(stop), over_seeds.mapper(2) as each:
        kept.extend(each(run, range(9)))
    assert (sorted(begun), kept) == ([0, 1, 2], [1, 2])


def test_seeds_are_listed_in_their_order():
    ours = {"frames": 1, "seconds": 1}
    runs = [
        {"recipe": "mine", "seed": x, "threshold": None, "ours": ours | {"return": x}}
        for x in (2, 0, 1)
    ]
    assert "0, 1, 2" in over_seeds.table(runs).rows[0]


def test_peak_memory_is_what_a_call_holds_at_once():
    peak = peak_bytes(lambda: [len(b"x" * 40_000_000) for _ in range(3)], "cpu")
    if peak is None:
        pytest.skip("this system does not say")
    assert peak == pytest.approx(40_000_000, rel=0.1)


def test_stored_results_are_shown_and_drawn(cli):
    """These files are never to be regenerated: add one for each new format."""
    files = sorted(Path(__file__).with_name("stored_results").iterdir())
    result = cli("bench", "show", *files, "--markdown", "--chart", "chart.svg")
    assert "| estimators/gae 1x512 |" in result.out
    assert "| cartpole-ppo |" in result.out
    assert "estimators/gae 1x512 vs TorchRL" in Path("chart.svg").read_text()
    assert "Worsened: 0." in cli("bench", "compare", files[-1], files[-1]).out


def test_a_chart_of_many_rows_has_a_line_for_each_group():
    rows = [{"name": f"sorting/{n}", "peer": "Peer, fast", "ratio": n / 10} for n in range(1, 40)]
    charts.draw_ratios(rows, Path("chart.svg"))
    drawn = Path("chart.svg").read_text()
    assert (drawn.count("vs Peer"), drawn.count("sorting vs Peer")) == (1, 1)
    assert "the peer is faster" in drawn


def test_the_threshold_is_reached_by_the_latest_ten_episodes():
    progress = over_seeds.Progress(100)
    for frames, (mean, episodes) in enumerate(
        [(200, 4), (0, 6), (0, 0), (110, 9), (150, 1), (0, 9)]
    ):
        progress.add(frames, frames / 2, mean, episodes)
    assert progress.reached == {"threshold_frames": 4, "threshold_seconds": 2}


@pytest.mark.parametrize("recipe", ["cartpole-ppo", "cartpole-dqn"])
def test_learning_beside_stable_baselines3(cli, monkeypatch, recipe):
    monkeypatch.setattr(over_seeds, "EPISODES", 2)
    options = ["--seeds", 2, "--frames", 1100, "--threshold", 5, "--out", "out.json"]
    result = cli("bench", "learn", recipe, *options)
    first, second = json.loads(Path("out.json").read_text())["learning"]
    assert first["ours"]["threshold_frames"] <= first["ours"]["frames"]
    assert first["peer"]["threshold_frames"] == first["peer"]["frames"] <= 2048
    returns = [x["ours"]["return"] for x in (first, second)]
    half = 12.706 * abs(returns[0] - returns[1]) / 2
    assert f"{over_seeds.number(sum(returns) / 2)} ± {over_seeds.number(half)}" in result.out
    assert "Did you mean 'cartpole-ppo'" in cli("bench", "learn", "cartpole-pp").err


def test_learning_warms_up_with_a_few_updates_of_the_whole_run(cli, monkeypatch):
    """A shorter run would stay eager, and leave the compiling to the first seed's time."""
    stepped, step = [], rl_train.Trainer.step

    def noted(trainer):
        row = step(trainer)
        stepped.append((trainer.run.directory, trainer.run.recipe["frames"], row["updates"] > 0))
        return row

    monkeypatch.setattr(rl_train.Trainer, "step", noted)
    monkeypatch.setattr(over_seeds, "EPISODES", 2)
    monkeypatch.setattr(over_seeds, "_warm", set())
    cli("bench", "learn", "cartpole-dqn", "--seeds", 1, "--frames", 1400, "--no-peers")
    warming = [(frames, learnt) for out, frames, learnt in stepped if out == stepped[0][0]]
    assert {frames for frames, _ in warming} == {1400}
    assert sum(learnt for _, learnt in warming) == 3


def test_a_chart_of_returns_has_a_line_for_each_seed(cli, monkeypatch):
    monkeypatch.setattr(over_seeds, "EPISODES", 2)
    Path("brief.toml").write_text('frames = 2000\neval_frames = 900\n[env]\nid = "CartPole-v1"\n')
    cli("bench", "learn", "brief.toml", "--seeds", 2, "--no-peers", "--out", "out.json")
    cli("bench", "show", "out.json", "--chart", "returns.svg")
    chart = Path("returns.svg").read_text()
    assert "CartPole-v1" in chart
    assert len(re.findall(r'<path d="M[^"]*" clip-path[^>]*stroke: #0072b2', chart)) == 2


@pytest.mark.parametrize("command", [("learn", "cartpole-ppo"), ("defaults", "-k", "Hopper/ours")])
def test_a_seed_that_diverges_is_not_left_out_of_the_mean(cli, monkeypatch, command):
    def diverge(*_, **__):
        raise rl_core.NonFiniteError("loss_critic became NaN")

    monkeypatch.setattr("rl_train.train", diverge)
    result = cli("bench", *command)
    assert result.status
    assert "loss_critic became NaN" in result.err


def test_the_defaults_beside_stable_baselines3s(cli, monkeypatch):
    monkeypatch.setattr(defaults, "EPISODES", 2)
    monkeypatch.setattr(defaults, "_LOSSES", {"a2c": (defaults.TASKS, 40)})
    cli("bench", "defaults", "-k", "CartPole", "--seeds", 1, "--out", "out.json")
    saved = json.loads(Path("out.json").read_text())
    ours, theirs = saved["defaults"]
    assert [(x["side"], x["return"] > 7) for x in (ours, theirs)] == [("ours", 1), ("peer", 1)]
    returns = [22, 22 + 478 * 0.2, 22 + 478 * 0.6, 500]  # the middle half scores 0.2 and 0.6
    saved["defaults"] = [theirs | {"return": 500}]
    saved["defaults"] += [ours | {"seed": i, "return": x} for i, x in enumerate(returns)]
    Path("out.json").write_text(json.dumps(saved))
    assert re.search(r"IQM of scores +0.400 +1.000", cli("bench", "show", "out.json").out)
