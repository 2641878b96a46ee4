"""Logging to MLflow."""

import logging
import os
import re
import tempfile
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock

from rl_core import Run, hookimpl, import_extra
from rl_train._loggers.tracker import starting, tracker_id
from rl_train._recipe.tree import flat

log = logging.getLogger("rl_train")
_SEND_SECONDS, _RETRY_SECONDS = 5, 60
_SQLITE = "sqlite:///"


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
        self._next_send = time.monotonic() + _SEND_SECONDS

    @hookimpl
    def rl_run_start(self, run: Run) -> None:
        # The runs of a sweep would all create a new database's tables at once, and corrupt it.
        user = zlib.crc32(os.fsencode(os.path.expanduser("~")))  # noqa: PTH111
        lock = filelock.FileLock(Path(tempfile.gettempdir(), f"rl-core-mlflow-{user}.lock"))
        with starting("MLflow"), lock:
            self._client = client = self._mlflow.MlflowClient(self._store(run))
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
        if time.monotonic() >= self._next_send:
            try:
                self._send()
            except Exception as error:  # its stores and transports each have errors of their own
                log.warning("cannot reach MLflow, so its rows are kept to be sent later: %s", error)
                self._next_send = time.monotonic() + _RETRY_SECONDS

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

    def _store(self, run: Run) -> str:
        """The tracking URI. A database file is found again, wherever the run is resumed from."""
        uri: str = self._uri or self._mlflow.get_tracking_uri()
        if not uri.startswith(_SQLITE):
            return uri
        here = os.path.abspath(uri.removeprefix(_SQLITE))  # noqa: PTH100
        first = tracker_id(run, "mlflow.store", lambda: here)
        return _SQLITE + (first if Path(first).exists() else here)

    def _send(self) -> None:
        self._client.log_batch(self._id, metrics=self._waiting)
        self._waiting, self._next_send = [], time.monotonic() + _SEND_SECONDS


def _legal(name: str) -> str:
    """MLflow's names are paths, with few kinds of character."""
    name = re.sub(r"[^\w. /-]", "_", name.replace("@", "_at_"))
    return "/".join(re.sub(r"^\.+", "_", part) or "_" for part in name.split("/"))[:200]
