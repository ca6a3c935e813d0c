"""Reads files into one log, and tells each row's format by its fields."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning_rl.episodes.logs import exchanges, langfuse, langsmith, otlp
from lightning_rl.episodes.logs.entries import WRONG_SHAPE, Log, Passed, plain_keys
from lightning_rl.episodes.logs.messages import gist
from lightning_rl.episodes.row_files import placed_rows
from lightning_rl.errors import InputError
from lightning_rl.gateway.protocols import FindReply
from lightning_rl.records import Json
from lightning_rl.system.logs import brief
from lightning_rl.text import as_text

_READERS: list[tuple[Callable[[Json], bool], Callable[[Json, Log], None]]] = [
    (otlp.is_export, otlp.read),
    (langsmith.is_run, langsmith.read_run),
    (langsmith.is_feedback, langsmith.read_feedback),
    (langfuse.is_observation, langfuse.read_observation),
    (langfuse.is_score, langfuse.read_score),
    (langfuse.is_trace, langfuse.read_trace),
    (exchanges.is_score, exchanges.read_score),
]
_FORMATS = 'Give lines of {"request": ..., "response": ...}, OTLP, or an export of Langfuse or LangSmith.'


def read_logs(files: list[Path], find_stored: FindReply) -> Log:
    """Raises InputError. `find_stored` finds a reply that was imported earlier, for a request that goes on from it."""
    log = Log()
    lines = exchanges.Exchanges(log, find_stored)
    for file in files:
        is_empty = True
        for place, row in _rows(file):
            is_empty = False
            _read_row(f"{file}, {place}", row, log, lines)
        log.passed[Passed.EMPTY_FILE] += is_empty
    if log.passed[Passed.EMPTY_FILE] == len(files):
        raise InputError(f"{files[0]} is empty. {_FORMATS}")
    for where, row in lines.in_order():
        with _blamed(where):
            lines.read(row)
    _join_spans(log)
    return log


def _rows(file: Path) -> Iterator[tuple[str, Any]]:
    if not file.is_file():
        raise InputError(
            f"{file} is a folder. Name the files in it." if file.is_dir() else f"There is no file at {file}."
        )
    if file.suffix.lower() in (".gz", ".zip", ".zst"):
        raise InputError(f"{file} is compressed. Unpack it first.")
    try:
        with file.open("rb") as opened:
            start = opened.read(4096)
        yield from otlp.protobuf_rows(file.read_bytes()) if otlp.is_protobuf(start) else placed_rows(file, [])
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}.") from None
    except InputError as error:
        raise InputError(
            f"{error} Correct or remove that line." if "valid JSON" in str(error) else str(error)
        ) from None
    except ValueError as error:
        raise InputError(f"{file}: {error}. Export it again.") from None


def _read_row(where: str, given: Any, log: Log, lines: exchanges.Exchanges) -> None:
    row = plain_keys(given) if isinstance(given, dict) else {}
    page = row.get("data", row.get("runs"))
    if exchanges.is_exchange(row):
        lines.add(where, row)
    elif read := next((read for recognises, read in _READERS if recognises(row)), None):
        with _blamed(where):
            read(row, log)
    elif isinstance(page, list):
        for number, each in enumerate(page, 1):
            _read_row(f"{where}, item {number}", each, log, lines)
    else:
        held = f"has the fields {', '.join(given)}" if row else f"is {as_text(given)}"
        raise InputError(f"{where}: this is not a log that can be imported. It {brief(held)}. {_FORMATS}")


@contextmanager
def _blamed(where: str) -> Iterator[None]:
    try:
        yield
    except WRONG_SHAPE as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else brief(str(error)).rstrip(".")
        raise InputError(
            f"{where}: this cannot be read: {problem}. Write it as its API has it, or remove it."
        ) from None


def _join_spans(log: Log) -> None:
    """Orders traced calls by time, and names their agents. Of two records of one call, the inner stays."""
    traced = sorted((each for each in log.calls if each.span is not None), key=lambda each: each.call.started)
    replies = {(each.trace, each.span): gist(each.call.response) for each in traced}
    inner_spans: dict[tuple[str | None, str | None], str | None] = {}
    for each in traced:
        lineage, reply = list(log.lineage(each)), gist(each.call.response)
        each.call.agent = next(filter(None, map(log.agents.get, lineage)), None)
        inner_spans |= {outer: each.span for outer in lineage[1:] if replies.get(outer) == reply}
    kept = [each for each in traced if (each.trace, each.span) not in inner_spans]
    log.passed[Passed.RECORDED_TWICE] += len(traced) - len(kept)
    log.calls = [each for each in log.calls if each.span is None] + kept
    for score in log.scores:
        score.span = inner_spans.get((score.trace, score.span), score.span)
