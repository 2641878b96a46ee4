"""A run's own links to the models, buffers and policies that it takes from other runs.

Resuming those runs replaces their results, on which this run's weights depend.
"""

import contextlib
import hashlib
import os
import shutil
from pathlib import Path

from rl_core import WriteError, distributed
from rl_train._recipe.origin import Origin
from rl_train._runs import checkpoints, provenance, run_folder
from rl_train._runs.run_folder import Stored


def keep(directory: Path, stored: Stored, origin: Origin) -> Stored:
    """Make the links in a run's folder, and return its record, which then names them."""

    def link() -> tuple[dict[str, Path], Stored]:
        before = dict(origin.sources.files)
        _link_results(origin, directory)
        if origin.sources.files == before:
            return before, stored
        now = Stored(stored.recipe, run_folder.read(directory).info | provenance.record(origin))
        run_folder.update(directory, stored, now, trusted=origin.sources.trusted)
        return origin.sources.files, now

    origin.sources.files, now = distributed.on_rank_zero(link)
    return now


def _link_results(origin: Origin, directory: Path) -> None:
    home = directory / run_folder.INPUTS
    for name, place in origin.sources.files.items():
        is_run = (place / run_folder.INFO).is_file()
        if not (is_run or (_is_result(place) and _is_in_a_run(place, but=directory))):
            continue
        folder = home / hashlib.sha256(os.fsencode(name)).hexdigest()[:8]
        try:
            shutil.rmtree(folder, ignore_errors=True)  # left by a kill
            folder.mkdir(parents=True)
            results = [*filter(_is_result, place.iterdir())] if is_run else [place]
            if is_run:
                _link_policy(place, folder)
            for result in results:
                if result.is_dir():
                    shutil.copytree(result, folder / result.name, copy_function=_link)
                else:
                    _link(result, folder / result.name)
        except OSError as error:
            raise WriteError(f"cannot keep a copy of {place} in {home}: {error}") from error
        origin.sources.files[name] = folder if is_run else folder / place.name


def _link_policy(run: Path, folder: Path) -> None:
    """Link what `load_policy` reads. The two texts are copied, as they may be edited in place."""
    for name in (run_folder.INFO, run_folder.RECIPE):
        shutil.copy2(run / name, folder / name)
    for checkpoint in checkpoints.listed(run):
        target = folder / checkpoint.path.relative_to(run)
        target.mkdir(parents=True)
        for name in (checkpoints.MANIFEST, checkpoints.WEIGHTS, checkpoints.CARRIED):
            with contextlib.suppress(FileNotFoundError):  # its run may be going on
                _link(checkpoint.path / name, target / name)


def _is_result(place: Path) -> bool:
    return place.suffix == ".safetensors" or any(place.glob("*.safetensors"))


def _is_in_a_run(place: Path, *, but: Path) -> bool:
    runs = (
        folder for folder in place.resolve().parents[:3] if (folder / run_folder.INFO).is_file()
    )
    return any(run != but.resolve() for run in runs)


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another disk, or one that has no hard links
        shutil.copy2(source, target)
