"""Logging to Weights & Biases."""

import inspect
import secrets
from collections.abc import Mapping
from typing import Any

from rl_core import Run, UsageError, did_you_mean, hookimpl, import_extra
from rl_train._loggers.tracker import starting, tracker_id

_OURS = {"config", "id", "resume", "reinit", "allow_val_change"}


class WandB:
    """Sends the recipe and every metric, by frames, to Weights & Biases.

    Other options, such as `project`, `entity`, `group`, `tags` and `mode`, go to `wandb.init`.

    Args:
        run_name: By default, the name of the run's folder.
    """

    def __init__(self, *, run_name: str | None = None, **options: Any) -> None:
        self._wandb = import_extra("wandb", "wandb")
        known = inspect.signature(self._wandb.init).parameters.keys() - _OURS
        for key in options.keys() - known:
            hint = did_you_mean(key, {*known, "run_name"})
            raise UsageError(f"the logger 'wandb' has no option 'logger.{key}'. {hint}")
        self._name, self._options = run_name, options
        self._logged: Any = None

    @hookimpl
    def rl_run_start(self, run: Run) -> None:
        options = {"dir": run.directory.absolute(), **self._options}
        # To capture the console, it would replace the streams that the progress bar draws on.
        options["settings"] = {"console": "off", **options.get("settings", {})}
        with starting("Weights & Biases"):
            self._logged = self._wandb.init(
                id=tracker_id(run, "wandb.id", lambda: secrets.token_hex(8)),
                name=self._name or run.directory.resolve().name,
                config=dict(run.recipe),
                resume="allow" if run.frames else None,
                reinit="create_new",
                allow_val_change=True,
                **options,
            )
            # Its own step cannot go back, as frames do when a killed run is resumed.
            self._logged.define_metric("*", step_metric="frames")

    @hookimpl(trylast=True)  # after the hooks that may log
    def rl_iteration_end(self, metrics: Mapping[str, float]) -> None:
        self._logged.log(dict(metrics))

    @hookimpl
    def rl_run_end(self, run: Run) -> None:
        if self._logged is not None:
            self._logged.finish(exit_code=int(run.failed))
