"""Reads the rows of JSON, tables, Parquet and data sets, however they were saved."""

import contextlib
import csv
import io
import itertools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from lightning_rl.episodes.fields import field_name, refuse_repeated_names
from lightning_rl.errors import InputError, suggest
from lightning_rl.text import parse_json, read_text

Rows = Iterator[tuple[str, Any]]
"""Each row, after the words that say where it is."""

HEADER_SEARCH_ROWS = 20
_DATASET = re.compile(r"(?P<name>.+?)(?::(?P<config>[\w.-]+))?(?:@(?P<split>[\w\[\]:%+]+))?")


def is_arrow(path: Path) -> bool:
    """Whether the rows come from Parquet or from a Hugging Face dataset, where a column has one type."""
    return not path.is_file() or path.suffix.lower() in (".parquet", ".pq")


def placed_rows(path: Path, wanted: list[str]) -> Rows:
    """Each with its place in the file, for messages."""
    suffix = path.suffix.lower()
    if not path.is_file():
        return _dataset_rows(path)
    if suffix in (".xlsx", ".xls", ".ods", ".numbers", ".gz", ".zip"):
        raise InputError(f"{path} is a workbook or an archive. Save the tasks as CSV or JSONL.")
    if is_arrow(path):
        return _parquet_rows(path)
    text = read_text(path).rstrip("\x1a\0")
    if suffix in (".json", ".jsonl", ".ndjson") or (suffix not in (".csv", ".tsv") and text.lstrip()[:1] in "{["):
        return _json_rows(path, text)
    return _table_rows(path, text, wanted)


def _json_rows(path: Path, text: str) -> Rows:
    """Objects one after another, an array of them, or an object that wraps a whole table."""
    text = re.sub("\r\n?", "\n", text)
    # A whole number past 64 bits stays exact, as text.
    decoder = json.JSONDecoder(parse_int=lambda digits: int(digits) if len(digits) < 19 else digits)
    gap = re.compile(r"[\s,\ufeff]*")
    end, line, length = 0, 1, len(text.strip())
    while (start := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", end, start)
        try:
            value, end = decoder.raw_decode(text, start)
            value = parse_json(json.dumps(value))
        except json.JSONDecodeError as error:
            # A line that was cut short is only noticed on the next one.
            cut_short = error.lineno > line and text[start : text.find("\n", start)].strip() not in ("{", "[")
            raise InputError(
                f"{path}, line {line if cut_short else error.lineno}: this is not valid JSON: {error.msg}."
            ) from None
        except (ValueError, RecursionError):
            raise InputError(f"{path}, line {line}: the task is nested too deeply.") from None
        if isinstance(value, dict) and end - start == length:  # it is all that the file holds
            value = _unwrapped(value)
        if isinstance(value, list):
            yield from ((f"item {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value
        line += text.count("\n", start, end)


def _unwrapped(document: dict[str, Any]) -> Any:
    """The rows of {"data": [...]}, or of a table written by columns as pandas does. Anything else is one task."""
    rows = document.get("tasks") or document.get("data") or document.get("rows")
    if len(document) == 1 and isinstance(rows, list):
        return rows
    columns = [dict(enumerate(each)) if isinstance(each, list) else each for each in document.values()]
    alike = all(isinstance(each, dict) and len(each) > 1 and each.keys() == columns[0].keys() for each in columns)
    if columns and alike and not any(map(_is_conversation, document.values())):
        return [{name: column[row] for name, column in zip(document, columns, strict=True)} for row in columns[0]]
    return document


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, dict) and {"role", "from"} & set(each) for each in value)


def _table_rows(path: Path, text: str, wanted: list[str]) -> Rows:
    """Cells stay text, exactly as typed."""
    csv.field_size_limit(sys.maxsize)
    delimiter, header_line = _table_layout(text, wanted, "\t" if path.suffix.lower() == ".tsv" else ",")
    header: list[str] = []
    try:
        rows = list(_cells(text, delimiter, csv.QUOTE_MINIMAL))
    except InputError as error:
        if delimiter != "\t":
            raise InputError(f"{path}, {error}") from None
        rows = list(_cells(text, delimiter, csv.QUOTE_NONE))  # many programs write tabs with no quoting at all
    if delimiter == "\t":
        plain = dict(_cells(text, delimiter, csv.QUOTE_NONE))
        if (joined := plain.keys() - dict(rows).keys()) and len(set(map(len, plain.values()))) == 1 and "\t" in text:
            raise InputError(
                f"{path}, line {min(joined)}: this may be a task, or part of a quoted cell. Save it as CSV."
            )
    for line, cells in rows:
        if line == header_line:
            header = cells
            refuse_repeated_names(f"{path}, line {line}", header)
        elif header and cells != header:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(
                    f"{path}, line {line}: there are {len(cells)} cells under a header of {len(header)}. "
                    f"Put double quotes around a value that holds {delimiter!r}."
                )
            yield f"line {line}", {name: cell for name, cell in zip(header, cells, strict=False) if field_name(name)}


def _cells(text: str, delimiter: str, quoting: Any) -> Iterator[tuple[int, list[str]]]:
    """The rows that are not blank, each with the line on which it starts."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, quoting=quoting, strict=True, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        raise InputError(
            f'line {line}: a quote is not closed where its cell ends. Inside quotes, write " twice.'
        ) from None


def _table_layout(text: str, wanted: list[str], usual: str) -> tuple[str, int]:
    """The delimiter, and the header's line: the first row with the most wanted names, or else with a full width."""
    candidates = []
    for delimiter in dict.fromkeys([usual, ",", ";", "\t", "|"]):
        rows = []
        with contextlib.suppress(InputError):
            for row in itertools.islice(_cells(text, delimiter, csv.QUOTE_MINIMAL), HEADER_SEARCH_ROWS):
                rows.append(row)
        widths = [len(cells) for _, cells in rows]
        for line, cells in rows:
            names = {field_name(cell) for cell in cells} - {""}
            regular = widths.count(len(cells)) * (len(names) > 1)
            candidates.append(((len(names & set(wanted)), regular, -line), delimiter, line))
    return max(candidates, key=lambda candidate: candidate[0], default=((), usual, 1))[1:]


def _plain_rows(rows: Any) -> Rows:
    for number, row in enumerate(rows, 1):
        yield f"row {number}", parse_json(msgspec.json.encode(row, enc_hook=str))


def _parquet_rows(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        return _plain_rows(pyarrow.parquet.read_table(path).to_pylist())
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def _dataset_rows(path: Path) -> Rows:
    """A Hugging Face dataset: FOLDER or OWNER/NAME, then perhaps :CONFIG and @SPLIT."""
    parts = _DATASET.fullmatch(str(path))
    name = Path(parts["name"]) if parts else path
    file_like = re.search(r"\.(jsonl?|ndjson|[ct]sv|txt|parquet|xlsx?)$", name.name, re.I)
    on_hub = len(name.parts) == 2 and not file_like and not Path(name.parts[0]).exists()
    if parts is None or not (name.is_dir() or on_hub):
        neighbours = [each.name for each in path.parent.glob("*")]
        nearest = suggest(path.name, neighbours) if neighbours else ""
        raise InputError(f"There is no task file at {path}. {nearest if nearest.endswith('?') else ''}".strip())
    import datasets

    try:
        if (name / "state.json").exists() or (name / "dataset_dict.json").exists():
            dataset = datasets.load_from_disk(name)
            return _plain_rows(dataset[parts["split"] or "train"] if isinstance(dataset, dict) else dataset)
        return _plain_rows(datasets.load_dataset(str(name), parts["config"], split=parts["split"] or "train"))
    except Exception as error:  # datasets has no common base for its errors
        raise InputError(f"Cannot load {path} as a Hugging Face dataset: {type(error).__name__}: {error}") from None
