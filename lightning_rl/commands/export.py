"""`export`: writes out a run's records as lines of JSON, its prompt as text, or its model."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import orjson

from lightning_rl.commands.export_model import write_model
from lightning_rl.config import Settings
from lightning_rl.errors import InputError
from lightning_rl.observe import prompts
from lightning_rl.observe.exports import LINES
from lightning_rl.records import Json
from lightning_rl.store import Store
from lightning_rl.text import printable
from lightning_rl.versions.catalogue import Versions


def export(arguments: Namespace) -> int:
    with closing(Store(arguments.run_dir)) as store:
        if lines := LINES.get(arguments.format):
            chosen = lines(store, agent=arguments.agent, credit=arguments.credit, min_reward=arguments.min_reward)
            _write_lines(_encoded(chosen), arguments.out, arguments.run_dir)
        elif arguments.format == "prompt":
            _write_lines(_prompt(store, arguments), arguments.out, arguments.run_dir)
        else:
            write_model(store, arguments)
    return 0


def _encoded(lines: Iterator[Json]) -> Iterator[bytes]:
    line = None
    for line in lines:
        yield orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)
    if line is None:
        print("Nothing in the run fits this format and these flags.", file=sys.stderr)


def _prompt(store: Store, arguments: Namespace) -> Iterator[bytes]:
    number = store.state.promoted[-1] if arguments.policy_version is None else arguments.policy_version
    version = Versions(store, arguments.run_dir).recorded(number)
    if not (paragraphs := list(prompts.as_text(store, version, arguments.agent, arguments.scope))):
        whose = f" of the agent {arguments.agent!r}" if arguments.agent else ""
        raise InputError(
            f"Version {number} of {arguments.run_dir} adds nothing to the prompt{whose}. See --improve and --scope."
        )
    shown = Settings.model_validate(store.state.settings).prompt.examples
    if version.prompt and version.prompt.examples > shown:
        print(f"A call gets only the {shown} nearest examples. A fixed few may gain far less.", file=sys.stderr)
    text = "\n\n".join(paragraphs) + "\n"
    return iter([(printable(text) if sys.stdout.isatty() and not arguments.out else text).encode()])


def _write_lines(encoded: Iterator[bytes], out: Path | None, run_dir: Path) -> None:
    if out is None:
        sys.stdout.buffer.writelines(encoded)
        return
    if out.is_dir() or out.resolve() in [path.resolve() for path in run_dir.glob("store.*")]:
        raise InputError(f"--out {out} is a folder or the run's own store. Name a new file.")
    if out.exists() and not out.is_file():  # such as /dev/stdout
        with out.open("wb") as file:
            file.writelines(encoded)
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    draft = out.with_name(f".{out.name}.{os.getpid()}")  # a failed export leaves an earlier one whole
    try:
        with draft.open("wb") as file:
            file.writelines(encoded)
        draft.replace(out)
    finally:
        draft.unlink(missing_ok=True)
