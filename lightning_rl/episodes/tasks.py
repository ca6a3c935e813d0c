"""Reads task files, however they were saved."""

import contextlib
import csv
import io
import itertools
import json
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import msgspec

from lightning_rl.errors import InputError, suggest
from lightning_rl.records import Task
from lightning_rl.text import as_text, parse_json, read_text

_Rows = Iterator[tuple[str, Any]]
"""Each row, after the words that say where it is."""

_HEADER_SEARCH_ROWS = 20
_DATASET = re.compile(r"(?P<name>.+?)(?::(?P<config>[\w.-]+))?(?:@(?P<split>[\w\[\]:%+]+))?")


def field_name(name: str) -> str:
    return name.strip(" \t\r\n\xa0\ufeff\u200b").lower()


class Fields(dict[str, Any]):
    """A task's fields, found in any case. A name with dots, such as `extra_info.question`, reaches inside a field."""

    def __missing__(self, name: str) -> Any:
        wanted = field_name(name)
        if super().__contains__(wanted):
            return self[wanted]
        outer, dot, inner = wanted.rpartition(".")
        parts = _parts(self.get(outer)) if dot else {}
        if inner not in parts:
            raise KeyError(name)
        return parts[inner]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.get(name, self) is not self

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def has_parts(self, name: str) -> bool:
        return bool(_parts(self.get(name)))

    def names(self) -> list[str]:
        """With those that are one level inside a field."""
        return [*self, *(f"{name}.{inner}" for name, value in self.items() for inner in _parts(value))]


def _parts(value: Any) -> dict[str, Any]:
    """What an object or a list holds, by name or by place. A table's cell may hold either as JSON."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with contextlib.suppress(ValueError):
            value = parse_json(value)
    if isinstance(value, list):
        return {str(place): item for place, item in enumerate(value)}
    return {field_name(name): item for name, item in value.items()} if isinstance(value, dict) else {}


def outer_names(*names: str | None) -> set[str]:
    """These fields, and the fields that hold them."""
    return {field_name(each) for name in names if name for each in (name, name.partition(".")[0])}


def read_rows(path: Path) -> Iterator[Fields]:
    """One at a time, for a reader that does not keep them whole."""
    return (_fields(f"{path}, {where}", row) for where, row in placed_rows(path, []))


def read_tasks(path: Path, needed: Collection[str] = (), filled: Collection[str] = ()) -> list[Task]:
    """Every task must have the `needed` fields, and something more than space in the `filled` ones."""
    wanted = [field_name(name) for name in (*needed, *filled)]
    return checked_tasks(path, placed_rows(path, wanted), needed, filled)


def checked_tasks(path: Path, given: _Rows, needed: Collection[str], filled: Collection[str]) -> list[Task]:
    wanted = [field_name(name) for name in (*needed, *filled)]
    rows = [(where, _fields(f"{path}, {where}", row)) for where, row in given]
    if not rows:
        raise InputError(f"{path} has no tasks. Give one JSON object per line, or a table with a header and rows.")
    if missing := [name for name in wanted if not any(name in fields for _, fields in rows)]:
        present = {name for _, fields in rows[:_HEADER_SEARCH_ROWS] for name in fields.names()}
        raise InputError(f"No task in {path} has the field {missing[0]!r}. {suggest(missing[0], present)}")
    tasks, places = [], dict[str, str]()
    for position, (where, fields) in enumerate(rows):
        if lacking := _lacking(fields, needed, filled):
            raise InputError(f"{path}, {where}: the task has no {lacking[0]!r}. Fill it in, or remove the task.")
        task = Task(as_text(position if fields.get("id") in (None, "") else fields["id"]).strip(), fields)
        if task.id in places:
            raise InputError(f"{path}, {where}: the id {task.id!r} is also that of {places[task.id]}. Ids must differ.")
        places[task.id] = where
        tasks.append(task)
    return tasks


def _lacking(fields: Fields, needed: Collection[str], filled: Collection[str]) -> list[str]:
    """Some needed fields may be blank, but a row in which all are is a total or a note, and not a task."""

    def blank(name: str) -> bool:
        return fields[name] == [] or not as_text(fields[name]).strip()

    absent = [name for name in (*needed, *filled) if fields.get(name) is None]
    return absent or list(filter(blank, filled)) or (list(needed) if all(map(blank, needed)) else [])


def _fields(where: str, row: Any) -> Fields:
    if not isinstance(row, dict):
        raise InputError(f'{where}: a task must be an object such as {{"question": "..."}}, not {as_text(row)[:60]}.')
    fields = Fields((field_name(name), value) for name, value in row.items())
    if len(fields) < len(row):
        _refuse_repeated_names(where, list(row))
    return fields


def _refuse_repeated_names(where: str, names: list[str]) -> None:
    if repeated := [name for name, count in Counter(map(field_name, names)).items() if name and count > 1]:
        raise InputError(f"{where}: two fields are named {repeated[0]!r}. Rename one; case and spaces do not count.")


def is_arrow(path: Path) -> bool:
    """Whether the rows come from Parquet or from a Hugging Face dataset, where a column has one type."""
    return not path.is_file() or path.suffix.lower() in (".parquet", ".pq")


def placed_rows(path: Path, wanted: list[str]) -> _Rows:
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


def _json_rows(path: Path, text: str) -> _Rows:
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


def _table_rows(path: Path, text: str, wanted: list[str]) -> _Rows:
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
            _refuse_repeated_names(f"{path}, line {line}", header)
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
            for row in itertools.islice(_cells(text, delimiter, csv.QUOTE_MINIMAL), _HEADER_SEARCH_ROWS):
                rows.append(row)
        widths = [len(cells) for _, cells in rows]
        for line, cells in rows:
            names = {field_name(cell) for cell in cells} - {""}
            regular = widths.count(len(cells)) * (len(names) > 1)
            candidates.append(((len(names & set(wanted)), regular, -line), delimiter, line))
    return max(candidates, key=lambda candidate: candidate[0], default=((), usual, 1))[1:]


def _plain_rows(rows: Any) -> _Rows:
    for number, row in enumerate(rows, 1):
        yield f"row {number}", parse_json(msgspec.json.encode(row, enc_hook=str))


def _parquet_rows(path: Path) -> _Rows:
    import pyarrow.parquet

    try:
        return _plain_rows(pyarrow.parquet.read_table(path).to_pylist())
    except (OSError, pyarrow.ArrowException) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from None


def _dataset_rows(path: Path) -> _Rows:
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
