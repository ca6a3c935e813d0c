"""Makes tasks of the rows of a file, and refuses a row that lacks what the run needs."""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from lightning_rl.episodes.fields import Fields, field_name, refuse_repeated_names
from lightning_rl.episodes.row_files import HEADER_SEARCH_ROWS, Rows, placed_rows
from lightning_rl.errors import InputError, suggest
from lightning_rl.records import Task
from lightning_rl.text import as_text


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


def checked_tasks(path: Path, given: Rows, needed: Collection[str], filled: Collection[str]) -> list[Task]:
    wanted = [field_name(name) for name in (*needed, *filled)]
    rows = [(where, _fields(f"{path}, {where}", row)) for where, row in given]
    if not rows:
        raise InputError(f"{path} has no tasks. Give one JSON object per line, or a table with a header and rows.")
    if missing := [name for name in wanted if not any(name in fields for _, fields in rows)]:
        present = {name for _, fields in rows[:HEADER_SEARCH_ROWS] for name in fields.names()}
        flag = " --expected-field names the field of the right answers." * (missing[0] in map(field_name, filled))
        raise InputError(f"No task in {path} has the field {missing[0]!r}. {suggest(missing[0], present)}{flag}")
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
        refuse_repeated_names(where, list(row))
    return fields
