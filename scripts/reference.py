"""Writes the tables of docs/reference.md from the command line's parser and the settings. `make reference` runs it."""

import argparse
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from lightning_rl.commands.arguments import build
from lightning_rl.config import Section, Settings, setting_names

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
Commands = dict[str, argparse.ArgumentParser]


def table(heads: list[str], rows: Iterable[list[str]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (heads, *rows)]
    return "\n".join([lines[0], "|---" * len(heads) + "|", *lines[1:]])


def code(text: object) -> str:
    return f"`{text}`" if text != "" else ""


def spelling(argument: argparse.Action) -> str:
    """As it is typed, such as `--out PATH` or `[VERSION]`."""
    value = str(argument.metavar or argument.dest).upper()
    if argument.option_strings:
        return argument.option_strings[-1] + ("" if argument.nargs == 0 else f" {value}")
    return {"?": f"[{value}]", "+": f"{value}..."}.get(str(argument.nargs), value)


def usage(command: argparse.ArgumentParser) -> str:
    if command.usage:
        return command.usage % {"prog": command.prog}
    needed = [each for each in command._actions if each.required or not each.option_strings]
    return " ".join([command.prog, *map(spelling, needed)])


def setting_flags(command: argparse.ArgumentParser) -> list[argparse.Action]:
    """Only a command that reads a settings file has them: the `--port` of `ui` is not the setting of that name."""
    if not any(each.dest == "config" for each in command._actions):
        return []
    names = setting_names(Settings)
    return [each for each in command._actions if each.dest in names]


def commands_table(commands: Commands) -> str:
    return table(["Command", "Does"], ([code(usage(each)), each.description or ""] for each in commands.values()))


def arguments_table(commands: Commands) -> str:
    """Every argument that is not a setting. One that several commands share stands once."""
    takers: dict[tuple[str, str], list[str]] = {}
    for name, command in commands.items():
        settings = setting_flags(command)
        for each in command._actions:
            meaning = each.help or ", ".join(map(code, each.choices or ()))
            if meaning and meaning != argparse.SUPPRESS and each.dest != "help" and each not in settings:
                takers.setdefault((spelling(each), meaning), []).append(name)
    rows = (
        ["All" if len(names) == len(commands) else ", ".join(map(code, names)), code(spelt), meaning]
        for (spelt, meaning), names in sorted(takers.items(), key=lambda item: len(item[1]) == 1)
    )
    return table(["Command", "Argument", "Meaning"], rows)


def default_of(field: FieldInfo) -> str:
    match field.default:
        case bool():
            return str(field.default).lower()
        case int() | float() | str():
            return str(field.default)
        case list():
            return ",".join(field.default)
    return ""


def meaning_of(field: FieldInfo) -> str:
    """Its description, with any choices that this leaves out."""
    meaning, kinds = field.description or "", (field.annotation, *get_args(field.annotation))
    choices = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    return meaning if all(choice in meaning for choice in choices) else f"{meaning} ({', '.join(choices)})"


def settings_tables(section: type[Section], flags: dict[str, str], prefix: str = "") -> Iterator[str]:
    """The section's own settings, and then each of its tables under a heading."""
    fields = sorted(section.model_fields.items())
    rows = (
        [code(prefix + name), code(flags.get(prefix + name, "")), code(default_of(field)), meaning_of(field)]
        for name, field in fields
        if not isinstance(field.default, Section)
    )
    yield table(["Setting", "Flag", "Default", "Meaning"], rows)
    for name, field in fields:
        if isinstance(field.default, Section):
            yield "### " + (field.default.__doc__ or name).partition("\n")[0].removesuffix(".")
            yield from settings_tables(type(field.default), flags, f"{prefix}{name}.")


def brought_up_to_date(page: str) -> str:
    """The page, with new tables between each `<!-- generated: NAME -->` and the next `<!-- end -->`."""
    _, commands = build()
    flags = {each.dest: each.option_strings[-1] for command in commands.values() for each in setting_flags(command)}
    parts = {
        "commands": commands_table(commands),
        "arguments": arguments_table(commands),
        "settings": "\n\n".join(settings_tables(Settings, flags)),
    }
    marked = re.compile(r"(<!-- generated: (\w+) -->).*?(<!-- end -->)", re.S)
    return marked.sub(lambda found: f"{found[1]}\n\n{parts[found[2]]}\n\n{found[3]}", page)


if __name__ == "__main__":
    PAGE.write_text(brought_up_to_date(PAGE.read_text()))
