"""Reading rows from JSON Lines, CSV, Parquet or text, in whichever way the file was saved."""

import csv
import io
import itertools
import json
import logging
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rl_core import UsageError, did_you_mean, find_file, import_extra, read_text
from rl_envs_llm._turns.messages import MAX_CHARACTERS, from_json

log = logging.getLogger("rl_envs_llm")
MAX_BYTES, MAX_PROMPTS = 2**30, 1_000_000
PromptSource = str | os.PathLike[str] | list[Any]
_HEADER_LINES = 20  # how far down a table's header may be
_DELIMITER = re.compile(r"[,;\t|]")
_MESSAGES = re.compile(
    r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:.*["'](role|content|value)["']\s*:""", re.S
)
_Records = Iterator[tuple[str, Any]]


def read_records(source: PromptSource, columns: Sequence[str]) -> _Records:
    """Each row of a file or a list, after its place. A table's header has one of `columns`."""
    name, count = "the prompts", 0
    if isinstance(source, str | os.PathLike):
        name = str(source)
        path = find_file(source)
        if path is None:
            near = [str(file) for file in Path(source).parent.glob("*.*")]
            raise UsageError(f"there is no prompts file {name!r}. {did_you_mean(name, near)}")
        records = _read_file(path, name, columns)
    else:
        records = _rows(source)
    for count, (place, record) in enumerate(records, 1):
        if count > MAX_PROMPTS:
            raise UsageError(f"there are more than {MAX_PROMPTS:,} rows in {name}, the limit")
        yield f"{place} of {name}", record
    if not count:
        raise UsageError(f"there are no rows in {name}")


def _rows(source: Iterable[Any]) -> _Records:
    if isinstance(source, Mapping):
        raise UsageError(
            f"the prompts must be rows, not a {type(source).__name__} of "
            f"{reprlib.repr(list(source))}; if those are splits, give one of them"
        )
    if hasattr(source, "iterrows"):  # iterating a DataFrame would give its headings
        source = map(_without_gaps, source.to_dict("records"))  # type: ignore[attr-defined]
    rows = map(_without_gaps, source) if hasattr(source, "features") else source
    return ((f"row {row}", record) for row, record in enumerate(rows))


def _parquet(path: Path, name: str) -> _Records:
    parquet = import_extra("pyarrow.parquet", "pyarrow")
    try:
        with parquet.ParquetFile(path) as file:
            about = file.metadata
            size = sum(about.row_group(i).total_byte_size for i in range(about.num_row_groups))
            if size > MAX_BYTES or about.num_rows > MAX_PROMPTS:
                raise UsageError(
                    f"{name} is past the limit of {MAX_PROMPTS:,} rows and {MAX_BYTES:,} bytes"
                )
            batches = (batch.to_pylist() for batch in file.iter_batches(1024))
            yield from _rows(map(_without_gaps, itertools.chain.from_iterable(batches)))
    except UsageError:
        raise
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot read {name} as Parquet: {error}") from error


def _without_gaps(row: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the Nones with which Arrow gives each message or call the keys of all the others."""

    def tidied(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: tidied(item) for key, item in value.items() if item is not None}
        return [*map(tidied, value)] if isinstance(value, list | np.ndarray) else value

    def is_chat(key: str, value: Any) -> bool:
        if key in ("tools", "functions", "chat_template_kwargs", "history"):
            return True
        messages = value if isinstance(value, list | np.ndarray) else [value]
        return all(isinstance(x, dict) and ("role" in x or "from" in x) for x in messages)

    return {key: tidied(value) if is_chat(key, value) else value for key, value in row.items()}


def which_column(names: Iterable[Any]) -> str:
    return f"It has {reprlib.repr(list(names))}; prompt_column names the one to use."


def _read_file(path: Path, name: str, columns: Sequence[str]) -> _Records:
    if path.suffix.lower() in (".parquet", ".pq"):
        return _parquet(path, name)
    text = read_text(path, max_bytes=MAX_BYTES)
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(
            f"{name} is not text (line {line} has a NUL); save it as JSON Lines, CSV or plain text"
        )
    suffix = path.suffix.lower()
    headings = text[:1000].partition("\n")[0].split("\t")  # spreadsheets save these as .txt
    if (suffix in (".csv", ".tsv") and text.strip()) or (
        headings[1:] and {*columns} & {*_names(headings, columns[0])}
    ):
        return _table(text, name, columns)
    if suffix in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*"', text):
        return _json(text, name)
    # Nobody sees a space at the end of a line, but to a model it makes another prompt.
    return ((f"line {number}", line.rstrip()) for number, line in _lines(text))


def _lines(text: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers. Only a line feed ends a line."""
    numbered = enumerate(io.StringIO(text), 1)
    return ((number, line.rstrip("\n")) for number, line in numbered if line.strip())


def _json(text: str, name: str) -> _Records:
    """The values of a JSON array, or values that follow each other on any number of lines."""
    decode, gap = json.JSONDecoder().raw_decode, re.compile(r"[\s,]*")
    start = text.find("[") + 1 if re.match(r'\s*\[\s*(?!\s|\{\s*"role")', text) else 0
    if start:
        if not text.rstrip().endswith("]"):
            raise UsageError(f"{name} opens a JSON array and does not close it; is it cut short?")
        text = text.rstrip()[:-1]
    line, counted, number = 1, 0, 0
    while (start := gap.match(text, start).end()) < len(text):  # type: ignore[union-attr]
        breaks, number = text.count("\n", counted, start), number + 1
        line, counted = line + breaks, start
        try:
            record, start = decode(text, start)
        except (ValueError, RecursionError) as error:
            quote = text[start : start + 80].partition("\n")[0]
            reason = getattr(error, "msg", "it is too long or too deeply nested")
            reason = reason.removesuffix(" at")
            raise UsageError(
                f"line {line} of {name} is not valid JSON ({reason}): {quote!r}"
            ) from None
        # An array may be all on one line.
        yield f"line {line}" if breaks or number == 1 else f"item {number} (line {line})", record


def _table(text: str, name: str, columns: Sequence[str]) -> _Records:
    """Rows under the first line that names one of `columns`, which also shows the delimiter."""
    if text.startswith("```"):  # pasted from Markdown
        text = text.rstrip().removesuffix("```")
    skipped, dialect, header = _header(text, name, columns)
    lines: Iterable[str] = itertools.islice(io.StringIO(text), skipped, None)
    if name.lower().endswith(".tsv") and not header[1:]:
        dialect["delimiter"] = "\t"
        lines = lines if '""' in text else _quoted_lines(lines, name)
    reader = csv.reader(lines, strict=True, **dialect)
    limit = csv.field_size_limit(MAX_CHARACTERS + 1)
    line = skipped + 1
    try:
        for cells in reader:
            place, line = f"line {line}", skipped + reader.line_num + 1
            if not any(cell.strip() for cell in cells) or _names(cells, columns[0]) == header:
                continue
            if any(cell.strip() for cell in cells[len(header) :]) or len(cells) < len(header):
                raise UsageError(
                    f"{place} of {name} has {len(cells)} cells under a header of {len(header)}; "
                    f"give each column one, and put any that holds {dialect['delimiter']!r} or a "
                    "line break in double quotes"
                )
            if dialect["delimiter"] == "\t" and header[1:]:
                _check_quotes(cells, f"{place} of {name}")
            pairs = zip(header, cells, strict=False)
            yield place, {key: _cell(cell, f"{place} of {name}") for key, cell in pairs if key}
    except csv.Error as error:
        raise UsageError(f"line {line} of {name} is not valid CSV: {error}") from None
    finally:
        csv.field_size_limit(limit)


def _cell(text: str, place: str) -> Any:
    """A cell's text; or its messages, if it holds some as JSON."""
    return from_json(text, f"a list of messages in {place}") if _MESSAGES.match(text) else text


def _quoted_lines(lines: Iterable[str], name: str) -> Iterator[str]:
    """Quote each line of a lone column, so that it is one row and its stray quotes are text."""
    for line in (line.rstrip("\t\n") for line in lines):
        if line.startswith('"') and line.count('"') == 1:
            log.warning("%s has a quote that its line does not close, which stays as text", name)
        yield line if re.fullmatch('"[^"]*"', line) else '"{}"'.format(line.replace('"', '""'))


def _check_quotes(cells: list[str], place: str) -> None:
    """Refuse a row that a quote has made of several, since many programs write TSV unquoted."""
    lines = [line.split("\t") for line in "\t".join(cells).split("\n")]
    if lines[1:] and all(len(x) == len(cells) and all(map(str.strip, x)) for x in lines):
        raise UsageError(
            f'a double quote (") in {place} joins {len(lines)} lines into one row, though each has '
            "a whole row's cells. If the quote is part of the text, put its cell in double quotes "
            "and write it twice"
        )


def _header(text: str, name: str, columns: Sequence[str]) -> tuple[int, dict[str, Any], list[str]]:
    """The number of the first line that names such a column, its CSV dialect, and its headings."""
    lines = [
        (number, line[:100_000]) for number, line in itertools.islice(_lines(text), _HEADER_LINES)
    ]
    for (number, line), column in itertools.product(lines, columns):
        # Only a mark beside the column's name can be the delimiter: other headings may hold any.
        cells, marks = _DELIMITER.split(line), ["", *_DELIMITER.findall(line), ""]
        places = [index for index, cell in enumerate(_names(cells, column)) if cell == column]
        beside = "".join(marks[index] + marks[index + 1] for index in places)
        delimiter = csv.Sniffer().sniff(line, beside).delimiter if beside else ","
        dialect: dict[str, Any] = {
            "delimiter": delimiter,
            "skipinitialspace": f"{delimiter} " in line,
        }
        header = _names(next(csv.reader([line], **dialect)), column)
        if column not in header:
            continue
        for key in filter(None, header):
            if header.count(key) > 1:
                raise UsageError(f"the header of {name} has the column {key!r} twice")
        return number, dialect, header
    first = _names(_DELIMITER.split(lines[0][1]), columns[0])
    raise UsageError(f"the header of {name} has no column {columns[0]!r}. {which_column(first)}")


def _names(cells: list[str], column: str) -> list[str]:
    """Headings as a function's parameters would spell them: "Right Answer" is `right_answer`."""
    *names, wanted = (re.sub(r"\W+", "_", x[:200].lower()).strip("_") for x in [*cells, column])
    while names and not names[-1]:
        names.pop()
    return [column if name == wanted else name for name in names]
