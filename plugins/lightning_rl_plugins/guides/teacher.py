"""The model that --teacher names plays the whole task."""

from lightning_rl import hookimpl
from lightning_rl.records import Guidance


@hookimpl(specname="guide")
def teacher(teacher: str | None) -> list[Guidance]:
    return [Guidance(teacher=teacher)] if teacher else []
