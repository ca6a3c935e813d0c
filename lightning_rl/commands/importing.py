"""The command that makes episodes of calls that were logged elsewhere."""

import shlex
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from lightning_rl import config
from lightning_rl.commands.flags import written_settings
from lightning_rl.commands.output import result_channel
from lightning_rl.commands.settings import resolve
from lightning_rl.episodes.judging import judge_episodes
from lightning_rl.episodes.logs.entries import Log, Passed
from lightning_rl.episodes.logs.reading import read_logs
from lightning_rl.episodes.logs.storing import Importer, Summary
from lightning_rl.episodes.scoring import Scorer
from lightning_rl.errors import InputError
from lightning_rl.gateway.tracing.spans import CONTENT_VARIABLE
from lightning_rl.records import Json
from lightning_rl.store import Store, directory, exists, live
from lightning_rl.store.redaction import Redactor
from lightning_rl.system.concurrency import interruptible
from lightning_rl.system.logs import BOLD, log

_HINTS = {
    Passed.NO_TEXT: f"OpenTelemetry's instrumentations and `export` record it only with {CONTENT_VARIABLE} set.",
    Passed.UNPAIRED: "Give a batch's input file and its output file to the same command.",
    Passed.UNKNOWN_TRACE: "Import these scores again once their calls are there.",
}


def import_logs(arguments: Namespace) -> int:
    """Every file is read before anything is stored."""
    settings = resolve("import", *written_settings(arguments))
    assert settings.run_dir
    with result_channel(arguments.json) as show:
        judge, redactors = Scorer(settings, live=True), _redactors(settings, settings.run_dir)
        if arguments.reward and len(judge.plugins) < len(settings.rewards):
            raise InputError(
                "An imported episode has no task, so --reward must name a plugin that needs none, such as `judge`. "
                "Or put the scores in the log."
            )
        read = _read(arguments.files, settings.run_dir)
        with _opened(settings, settings.run_dir) as store:
            summary = Importer(store, redactors).add(read)
            _report(summary)
            verdicts = _judge(store, judge, settings)
        show(vars(summary) | verdicts | {"run_dir": str(settings.run_dir)})
    if summary.calls or summary.calls_already_there or summary.scores:
        name = shlex.quote(str(arguments.run_dir or settings.run_dir))
        prompt, weights = f"lightning-rl train --improve prompt --run-dir {name}", f"lightning-rl sft --data {name}"
        log.info(f"Learn from them with `{prompt}`, or with `{weights}`.", extra=BOLD)
    return 1 if verdicts["not_judged"] and not verdicts["judged"] else 0


def _redactors(settings: config.Settings, run_dir: Path) -> list[Redactor]:
    """A command may add to what the run redacts, and cannot take from it."""
    stored = directory.remembered(run_dir).settings
    runs_own = config.validated(config.Settings, stored) if stored.get("redaction") else settings
    is_same = (runs_own.redaction, runs_own.methods) == (settings.redaction, settings.methods)
    return [Redactor(settings)] if is_same else [Redactor(runs_own), Redactor(settings)]


def _read(files: list[Path], run_dir: Path) -> Log:
    try:
        if not exists(run_dir):
            return read_logs(files, lambda _: None)
        with closing(Store(run_dir)) as store:
            return read_logs(files, store.call)
    except InputError as error:
        raise InputError(f"{error} Nothing was imported.") from None


@contextmanager
def _opened(settings: config.Settings, run_dir: Path) -> Iterator[Store]:
    """Only a new run directory is locked, and only while it is given its settings."""
    if not directory.remembered(run_dir).settings:
        with directory.opened(run_dir, settings.store) as store:
            directory.remember(store, run_dir, settings, None)
    with closing(Store(run_dir, url=settings.store)) as store:
        yield store


def _judge(store: Store, judge: Scorer, settings: config.Settings) -> Json:
    if not (episodes := live.unjudged_imports(store) if judge.plugins else []):
        return {"judged": 0, "not_judged": 0}
    log.info(f"The judge is scoring {_counted(len(episodes), 'episode')}.")
    failures = interruptible(judge_episodes(store, judge, episodes, settings), "The same command judges the rest.")
    if failures:
        log.warning(
            f"{len(failures):,} could not be judged, and the same command tries again. The first: {failures[0][1]}"
        )
    return {"judged": len(episodes) - len(failures), "not_judged": len(failures)}


def _report(summary: Summary) -> None:
    calls, scores = _counted(summary.calls, "call"), _counted(summary.scores, "score")
    log.info(f"Added {_counted(summary.episodes, 'episode')}, {calls} and {scores}.")
    if summary.calls_already_there or summary.scores_already_there:
        calls, scores = _counted(summary.calls_already_there, "call"), _counted(summary.scores_already_there, "score")
        log.info(f"Already there: {calls} and {scores}.")
    for reason, count in summary.passed_over.most_common():
        log.info(f"Passed over {count:,}: {reason}. {_HINTS.get(reason, '')}".strip())


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
