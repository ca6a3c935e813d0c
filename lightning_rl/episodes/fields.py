"""The fields of a task, whose names ignore case and the space around them."""

import contextlib
from collections import Counter
from typing import Any

from lightning_rl.errors import InputError
from lightning_rl.text import parse_json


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


def refuse_repeated_names(where: str, names: list[str]) -> None:
    if repeated := [name for name, count in Counter(map(field_name, names)).items() if name and count > 1]:
        raise InputError(f"{where}: two fields are named {repeated[0]!r}. Rename one; case and spaces do not count.")
