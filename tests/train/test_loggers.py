"""The trackers, through their real libraries, on local files."""

import contextlib
import json
import math
import random
import struct
from pathlib import Path

import pytest
from runs import TINY, assert_same_run, rows

import rl_train
from rl_core import UsageError, WriteError

RECIPE = TINY | {"env": TINY["env"] | {"vectorization_mode": "sync"}}


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))


class Own:
    """Logs after the row is written, shows whether anything else has drawn, and may fail."""

    def __init__(self, fail_at=math.inf):
        self.fail_at = fail_at

    def rl_iteration_end(self, run):
        run.log("pass@1", random.random())
        if run.frames >= self.fail_at:
            raise KeyError("a bug")


def in_two_parts(logger):
    rl_train.train(RECIPE, out="plain", hooks=[Own()])
    rl_train.train(RECIPE | {"logger": logger, "frames": 128}, out="run", hooks=[Own()])
    rl_train.resume("run", frames=256, hooks=[Own()])
    assert_same_run("plain", "run")
    with pytest.raises(KeyError):
        rl_train.train(RECIPE | {"logger": logger}, out="failed", hooks=[Own(fail_at=128)])


def wandb_records(file):
    """The file is a LevelDB log: blocks of 32 KiB, in which each piece has a 7-byte header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last
            yield Record.FromString(pieces)
            pieces = b""
        at += -at % 32768 if -at % 32768 < 7 else 0


def test_weights_and_biases_gets_the_recipe_and_every_row_under_one_id():
    import wandb

    try:
        in_two_parts({"name": "wandb", "project": "mine", "tags": ["a"]})
    finally:
        wandb.teardown()
    records = [
        x
        for file in sorted(Path("run").glob("wandb/offline*/*.wandb"))
        for x in wandb_records(file)
    ]
    starts = [x.run for x in records if x.HasField("run")]
    assert {(x.run_id, x.project, x.display_name, *x.tags) for x in starts} == {
        (Path("run/wandb.id").read_text().strip(), "mine", "run", "a")
    }
    config = {x.key: json.loads(x.value_json) for x in starts[-1].config.update}
    assert (config["frames"], config["loss"]["clip_epsilon"]) == (256, 0.2)
    history = [
        {x.key or x.nested_key[0]: json.loads(x.value_json) for x in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    assert [{k: x for k, x in row.items() if k[0] != "_"} for row in history] == rows("run")
    assert {x.metric.step_metric for x in records if x.metric.glob_name == "*"} == {"frames"}
    for name, code in (("run", 0), ("failed", 1)):
        found = wandb_records(next(Path(name).glob("wandb/offline*/*.wandb")))
        assert [x.exit.exit_code for x in found if x.HasField("exit")] == [code]


def test_mlflow_gets_the_recipe_and_every_row_under_one_id(tmp_path):
    import mlflow

    uri = f"sqlite:///{tmp_path}/runs.db"
    in_two_parts(
        {"name": "mlflow", "tracking_uri": uri, "experiment_name": "mine", "tags": {"a": "b"}}
    )
    client = mlflow.MlflowClient(uri)
    found = client.search_runs([client.get_experiment_by_name("mine").experiment_id])
    assert sorted((x.info.run_name, x.info.status) for x in found) == [
        ("failed", "FAILED"),
        ("run", "FINISHED"),
    ]
    run = client.get_run(Path("run/mlflow.id").read_text().strip())
    assert (run.data.params["loss.clip_epsilon"], run.data.params["frames"]) == ("0.2", "128")
    assert (run.data.tags["frames from frame 128"], run.data.tags["a"]) == ("256", "b")
    for key in rows("run")[-1].keys() - {"frames"}:
        history = client.get_metric_history(run.info.run_id, key.replace("@", "_at_"))
        expected = [(row["frames"], row[key]) for row in rows("run") if key in row]
        assert sorted((x.step, x.value) for x in history) == expected


def logged_frames(uri):
    import mlflow

    run_id = Path("run/mlflow.id").read_text().strip()
    return sorted(x.step for x in mlflow.MlflowClient(uri).get_metric_history(run_id, "updates"))


def test_rows_that_mlflow_did_not_take_are_sent_again(tmp_path, monkeypatch, caplog):
    import mlflow

    send, faults = mlflow.MlflowClient.log_batch, [ConnectionError("reset")]

    def unreliable(client, run_id, metrics=(), **others):
        if metrics and faults:
            raise faults.pop()
        return send(client, run_id, metrics, **others)

    monkeypatch.setattr(mlflow.MlflowClient, "log_batch", unreliable)
    monkeypatch.setattr("rl_train._loggers.mlflow._SEND_SECONDS", 0)
    uri = f"sqlite:///{tmp_path}/runs.db"
    rl_train.train(TINY | {"logger": {"name": "mlflow", "tracking_uri": uri}}, out="run")
    assert logged_frames(uri) == [row["frames"] for row in rows("run")]
    assert not faults


def test_mlflows_default_store_is_found_from_another_folder(tmp_path, monkeypatch):
    monkeypatch.delattr("os.getuid")  # as on Windows
    rl_train.train(TINY | {"logger": {"name": "mlflow"}}, out="run")
    Path("elsewhere").mkdir()
    with contextlib.chdir("elsewhere"):
        rl_train.resume("../run", frames=400)
    assert logged_frames(f"sqlite:///{tmp_path}/mlflow.db") == [x["frames"] for x in rows("run")]


def test_a_tracker_that_cannot_start_stops_the_run_before_it_trains():
    with pytest.raises(UsageError, match=r"no option 'logger.projet'.*project"):
        rl_train.train(TINY | {"logger": {"name": "wandb", "projet": "x"}})
    with pytest.raises(WriteError, match="cannot log to MLflow"):
        rl_train.train(
            TINY | {"logger": {"name": "mlflow", "tracking_uri": "nowhere:x"}}, out="run"
        )
    assert not Path("run").exists()
