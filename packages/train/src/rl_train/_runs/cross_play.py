"""The results of cross-play, as a run keeps them."""

from pathlib import Path

from pydantic import BaseModel

from rl_train._runs import migrations, run_folder

FILE, FORMAT = "cross_play.json", 1


class Rated(BaseModel):
    """A player, and its results against each player in order. There is None against itself."""

    name: str
    frames: int | None
    """The frames of its checkpoint, if the player is from the run that keeps the table."""
    elo: float
    win_rates: list[float | None]
    draw_rates: list[float | None]


class CrossPlay(BaseModel):
    format: int = FORMAT
    episodes: int
    """How many each pair has played on each side."""
    players: list[Rated]


def write(directory: Path, table: CrossPlay) -> None:
    run_folder.write_whole(directory / FILE, table.model_dump_json(indent=1) + "\n")


def read(directory: Path) -> CrossPlay | None:
    file = directory / FILE
    if not file.exists():
        return None
    with run_folder.parsing(file, dispensable=True) as saved:
        migrations.refuse_newer(file, saved["format"], FORMAT)
        return CrossPlay.model_validate(saved)
