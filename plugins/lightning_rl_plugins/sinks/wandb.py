"""Logs each step's figures to Weights & Biases, which also gets the run's settings and no episode's text."""

import os
import secrets
from collections.abc import Generator
from pathlib import Path
from typing import Literal

from pydantic import Field

from lightning_rl import hookimpl
from lightning_rl.config import Section
from lightning_rl.errors import InputError
from lightning_rl.records import Json


class Settings(Section):
    """Where the run appears in Weights & Biases."""

    project: str = Field("lightning-rl", description="the project that the run is filed under")
    entity: str | None = Field(None, description="the team or user; by default your own")
    name: str | None = Field(None, description="the run's name; by default its directory's")
    mode: Literal["online", "offline"] | None = Field(None, description="by default WANDB_MODE, or else online")


@hookimpl(specname="sink")
def wandb(run_dir: Path, run_settings: Json, settings: Settings) -> Generator[None, tuple[int, Json], None]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # read when the library is imported
    try:
        import wandb as library
    except ImportError:
        raise InputError("This sink needs the extra `wandb`, or `pip install wandb`.") from None
    identity = run_dir / "wandb-id"  # so that a resumed run goes on with the same curves
    if not identity.exists():
        identity.write_text(secrets.token_hex(8))
    try:
        run = library.init(
            project=settings.project,
            entity=settings.entity,
            name=settings.name or run_dir.resolve().name,
            mode=settings.mode,
            id=identity.read_text().strip(),
            resume="allow",
            dir=str(run_dir),
            # An agent's command line may hold a key, and the console shows parts of episodes.
            config={name: value for name, value in run_settings.items() if name not in ("command", "engine_key")},
            settings=library.Settings(console="off", silent=True, disable_git=True, x_disable_meta=True),
        )
    except library.Error as error:
        fix = "Run `wandb login`, or set methods.wandb.mode = offline."
        raise InputError(f"Weights & Biases did not start: {error}. {fix}") from None
    try:
        run.define_metric("*", step_metric="step")  # its own counter would drop a second entry for a step
        while True:
            step, figures = yield
            run.log({"step": step} | {name: value for name, value in figures.items() if value is not None})
    finally:
        run.finish()
