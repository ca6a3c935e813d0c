"""Writes each step's figures as TensorBoard scalars."""

import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path

from pydantic import Field

from lightning_rl import hookimpl
from lightning_rl.config import Section
from lightning_rl.errors import InputError
from lightning_rl.records import Json


class Settings(Section):
    """Where the figures are written."""

    folder: Path = Field(Path("tensorboard"), description="for the event files; a relative one is in the run directory")


@hookimpl(specname="sink")
def tensorboard(run_dir: Path, settings: Settings) -> Generator[None, tuple[int, Json], None]:
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.event_file_writer import EventFileWriter
    except ImportError:
        raise InputError("This sink needs the extra `tensorboard`, or `pip install tensorboard`.") from None
    with closing(EventFileWriter(str(run_dir / settings.folder.expanduser()))) as writer:
        while True:
            step, figures = yield
            values = [Summary.Value(tag=tag, simple_value=value) for tag, value in figures.items() if value is not None]
            writer.add_event(Event(wall_time=time.time(), step=step, summary=Summary(value=values)))
            writer.flush()
