"""Reads a command line's flags and its settings file, as tables of settings."""

import tomllib
from argparse import Namespace
from pathlib import Path

from lightning_rl.commands import settings_files
from lightning_rl.commands.arguments import FLAGS
from lightning_rl.errors import InputError
from lightning_rl.records import Json

DEFAULT_FILE = Path("lightning-rl.toml")


def written_settings(arguments: Namespace) -> tuple[Json, Json]:
    """Those of the file, and those of the flags."""
    names = (name for group in FLAGS.values() for name in group)
    flags = settings_files.merged(
        *(settings_files.nested(name, value) for name in names if (value := vars(arguments).get(name)) is not None)
    )
    if "route" in flags:
        flags["route"] = dict(_pair("--route", route, "NAME=PROVIDER/MODEL") for route in flags["route"])
    if len(flags.get("reward", [])) == 1:
        (flags["reward"],) = flags["reward"]
    if getattr(arguments, "learn", False):
        flags["learn"] = True
    if arguments.command:
        flags["command"] = arguments.command
    given = settings_files.anchored(settings_files.merged(flags, *map(_assignment, arguments.set)), Path.cwd())
    file = arguments.config or (DEFAULT_FILE if DEFAULT_FILE.is_file() else None)
    return settings_files.read_file(file) if file else {}, given


def assigned(assignments: list[str]) -> Json:
    """The settings of --set alone."""
    return settings_files.anchored(settings_files.merged(*map(_assignment, assignments)), Path.cwd())


def _pair(flag: str, text: str, form: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name.strip() and equals):
        raise InputError(f"{flag} {text} must have the form {form}.")
    return name.strip(), value.strip()


def _assignment(text: str) -> Json:
    """The value is TOML if it can be, and otherwise plain text."""
    key, raw = _pair("--set", text, "KEY=VALUE")
    try:
        value = tomllib.loads(f"value = {raw}")["value"]
    except tomllib.TOMLDecodeError:
        value = raw
    return settings_files.nested(key, value)
