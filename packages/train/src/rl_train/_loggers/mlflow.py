"""Logging to MLflow."""

import os
import re
import tempfile
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock

from rl_core import Run, hookimpl, import_extra
from rl_train._loggers.tracker import starting, tracker_id
from rl_train._recipe.tree import flat

_SEND_SECONDS = 5


class MLflow:
    """Sends the recipe as parameters, and every metric by frames, to MLflow.

    Args:
        tracking_uri: By default MLflow's own: `MLFLOW_TRACKING_URI`, or else `mlflow.db` in the
            current folder.
        experiment_name: It is created if it does not exist.
        run_name: By default, the name of the run's folder.
        tags: To put on the run.
    """

    def __init__(
        self,
        *,
        tracking_uri: str | None = None,
        experiment_name: str = "rl-core",
        run_name: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> None:
        self._mlflow = import_extra("mlflow", "mlflow")
        self._uri, self._experiment = tracking_uri, experiment_name
        self._name, self._tags = run_name, dict(tags or {})
        self._id: str | None = None
        self._waiting: list[Any] = []
        self._sent = time.monotonic()

    @hookimpl
    def rl_run_start(self, run: Run) -> None:
        # The runs of a sweep would all create a new database's tables at once, and corrupt it.
        lock = filelock.FileLock(Path(tempfile.gettempdir(), f"rl-core-mlflow-{os.getuid()}.lock"))
        with starting("MLflow"), lock:
            self._client = client = self._mlflow.MlflowClient(self._uri)
            run_id = tracker_id(run, "mlflow.id", lambda: self._create(run))
            logged = client.get_run(run_id).data.params
            client.update_run(run_id, status="RUNNING")
            self._id, entities = run_id, self._mlflow.entities
            recipe = {_legal(key): str(value)[:6000] for key, value in flat(run.recipe).items()}
            client.log_batch(
                run_id,
                params=[entities.Param(key, x) for key, x in recipe.items() if key not in logged],
                tags=[  # MLflow lets no parameter change
                    entities.RunTag(f"{key} from frame {run.frames}", value)
                    for key, value in recipe.items()
                    if logged.get(key, value) != value
                ],
            )

    @hookimpl(trylast=True)  # after the hooks that may log
    def rl_iteration_end(self, run: Run, metrics: Mapping[str, float]) -> None:
        now, metric = int(time.time() * 1000), self._mlflow.entities.Metric
        self._waiting += [
            metric(_legal(key), float(value), now, run.frames)
            for key, value in metrics.items()
            if key != "frames"
        ]
        if time.monotonic() >= self._sent + _SEND_SECONDS:
            self._send()

    @hookimpl
    def rl_run_end(self, run: Run) -> None:
        if self._id is not None:
            self._send()
            self._client.set_terminated(self._id, "FAILED" if run.failed else "FINISHED")

    def _create(self, run: Run) -> str:
        client = self._client
        if client.get_experiment_by_name(self._experiment) is None:
            try:
                client.create_experiment(self._experiment)
            except self._mlflow.MlflowException as error:  # another run may have been quicker
                if error.error_code != "RESOURCE_ALREADY_EXISTS":
                    raise
        experiment = client.get_experiment_by_name(self._experiment).experiment_id
        name = self._name or run.directory.resolve().name
        return client.create_run(experiment, tags=self._tags, run_name=name).info.run_id

    def _send(self) -> None:
        waiting, self._waiting = self._waiting, []
        self._client.log_batch(self._id, metrics=waiting)
        self._sent = time.monotonic()


def _legal(name: str) -> str:
    """MLflow's names are paths, with few kinds of character."""
    name = re.sub(r"[^\w. /-]", "_", name.replace("@", "_at_"))
    return "/".join(re.sub(r"^\.+", "_", part) or "_" for part in name.split("/"))[:200]
