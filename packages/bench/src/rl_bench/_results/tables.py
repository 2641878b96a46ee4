"""Tables for a terminal or in Markdown. Whatever a name holds stays text."""

import re
from dataclasses import dataclass, field

import rich.table
from rich.console import Console
from rich.text import Text


@dataclass
class Table:
    headings: list[str]
    left: set[int] = field(default_factory=lambda: {0})
    title: str = ""
    rows: list[list[str]] = field(default_factory=list)
    marks: dict[tuple[int, int], str] = field(default_factory=dict)
    """The colours of cells that stand out, by row and column."""
    notes: list[str] = field(default_factory=list)

    def mark(self, column: int, colour: str) -> None:
        """Make a cell of the last row stand out."""
        self.marks[len(self.rows) - 1, column] = colour

    def print(self, *, markdown: bool) -> None:
        if markdown:
            print(self._markdown())
            return
        console = Console(markup=False, emoji=False, highlight=False)
        table = rich.table.Table(box=None, pad_edge=False)
        used = [x for x in range(len(self.headings)) if any(row[x] for row in self.rows)]
        for x in used:
            table.add_column(self.headings[x], justify="left" if x in self.left else "right")
        for y, row in enumerate(self.rows):
            table.add_row(*(Text(_plain(row[x]), self.marks.get((y, x), "")) for x in used))
        console.width = 10_000  # a narrow terminal may wrap a line, but no digit is ever cut
        if self.title:
            console.print(self.title, end="\n\n")
        if self.rows:
            console.print(table)
        for index, note in enumerate(self.notes):
            console.print("\n" * (not index and bool(self.rows)) + _plain(note))

    def _markdown(self) -> str:
        rule = ["---" if index in self.left else "--:" for index in range(len(self.headings))]
        cells = [
            [
                f"**{_escaped(c)}**" if (y, x) in self.marks else _escaped(c)
                for x, c in enumerate(row)
            ]
            for y, row in enumerate(self.rows)
        ]
        table = [f"| {' | '.join(row)} |" for row in (self.headings, rule, *cells)]
        parts = [self.title], table if cells else [], [f"- {_escaped(x)}" for x in self.notes]
        return "\n\n".join(text for part in parts if (text := "\n".join(part)))


def _plain(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _escaped(text: str) -> str:
    """An underscore inside a word means nothing. On a forge, @ and # would make links."""
    text = re.sub(r"[\\`*\[\]<>|~$&!#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", _plain(text))
    return text.replace("@", "@\u200b")


def duration(seconds: float) -> str:
    units = ((1, "s"), (1e-3, "ms"), (1e-6, "us"))
    scale, unit = next((x for x in units if seconds >= 0.9995 * x[0]), (1e-9, "ns"))
    return f"{figure(seconds / scale)} {unit}"


def figure(value: float) -> str:
    """Three digits, and never an exponent for a large number."""
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 999.5 else f"{value:.3g}"
