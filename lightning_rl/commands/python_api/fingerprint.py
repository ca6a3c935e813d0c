"""A digest of what a function or an agent object does, by which a resumed run notices that it was edited.

It covers the user's own code and the values that this code reads, except those that it changes, such as a counter or a
log. File names, line numbers, addresses and the order of sets stay out, so every process gets the same digest.
"""

import dis
import hashlib
import sys
from collections.abc import Collection, Iterator
from functools import cached_property
from inspect import getattr_static, getmembers_static, isbuiltin, isfunction, ismemberdescriptor
from numbers import Number
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

_DEFINING_ATTRIBUTES = """
    __doc__ __func__ __self__ __wrapped__ __pydantic_fields__ func args keywords fget pattern _value_ default
    instruction instructions _instructions _system_prompts _system_messages prompt_templates template prompt messages
    content role goal backstory description expected_output signature predict temperature max_tokens model_settings
    tools _tools _function_toolset on_invoke_tool _invoke_tool_impl _func afunc coroutine function forward kwargs
    nodes edges bound first middle last agents tasks handoffs _participants
""".split()  # noqa: SIM905
"""Where Python's wrappers keep their function, and the frameworks their prompts, tools and members."""
_CHANGING_METHODS = ("append", "appendleft", "extend", "insert", "add", "update", "setdefault", "pop", "clear")
_SHARED_BY_THE_COMPILER = (tuple, frozenset, CodeType)
"""Whether two equal ones are the same object says nothing about the code."""


def fingerprint(root: object) -> str:
    walk = _Walk()
    while True:  # code that is reached late may read or change what was passed earlier
        known_before = len(walk.read), len(walk.changed)
        digest = walk.digest(root)
        if known_before == (len(walk.read), len(walk.changed)):
            return digest


class _Walk:
    """Visits all that an object leads to, and learns on the way which names the user's code reads and changes."""

    def __init__(self) -> None:
        self.read, self.changed = set(_DEFINING_ATTRIBUTES), set[str | None]()

    def digest(self, root: object) -> str:
        digest, pending, visited = hashlib.sha256(), [root], dict[int, object]()
        while pending:
            value = pending.pop()
            if issubclass(type(value), str | bytes | Number | None):
                digest.update(ascii(value).encode() + b",")
            elif id(value) not in visited or type(value) in _SHARED_BY_THE_COMPILER:
                visited[id(value)] = value
                pending += [*(parts := self._parts(value)), len(parts), type(value).__name__]
        return digest.hexdigest()[:12]

    def _parts(self, value: Any) -> list[Any]:
        if isinstance(value, dict):
            return sorted(value.items(), key=lambda item: repr(item[0]))
        if isinstance(value, list | tuple | set | frozenset):
            return list(value) if isinstance(value, list | tuple) else sorted(value, key=repr)
        if isinstance(value, CodeType):
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        if isinstance(value, FunctionType):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            named = {name: cell.cell_contents for name, cell in cells if cell != CellType()}
            if not _is_users(value.__globals__):
                return [value.__qualname__, self._without_state(named)]
            named |= {name: value.__globals__.get(name) for name in self._globals_read(value.__code__)}
            return [value.__code__, value.__defaults__, value.__kwdefaults__, self._without_state(named)]
        if isinstance(value, type | ModuleType):
            module = sys.modules.get(value.__module__) if isinstance(value, type) else value
            if module and not _is_users(vars(module)):
                return [value.__name__, value.__doc__]  # DSPy makes classes whose docstring is the prompt
            methods = getmembers_static(value, isfunction) if isinstance(value, type) else []
            return [methods, self._attributes(value)]
        return [type(value), getattr(value, "__name__", None) if isbuiltin(value) else self._attributes(value)]

    def _attributes(self, value: object) -> dict[str, Any]:
        """Those that are read, without running a property. A cached one is left out, since it appears on first use."""
        names = [name for name in self.read if not isinstance(getattr_static(type(value), name, None), cached_property)]
        found = {name: each for name in names if (each := getattr_static(value, name, None)) is not None}
        slots = {name: getattr(value, name, None) for name, each in found.items() if ismemberdescriptor(each)}
        return self._without_state(found | slots)

    def _without_state(self, named: dict[str, Any]) -> dict[str, Any]:
        state = {name for name in self.changed if name in named and isinstance(named[name], Collection | Number | None)}
        return {name: value for name, value in named.items() if name not in state}

    def _globals_read(self, code: CodeType) -> Iterator[str]:
        """Also notes the attributes that the code reads, and the names that it changes."""
        self.read.update(name for name in code.co_names if not name.startswith("__"))
        last_name: dict[object, str] = {}  # by where its expression starts: `log` for `self.log`
        for step in dis.get_instructions(code):
            start, name = step.positions and step.positions[::2], step.argval
            if isinstance(name, CodeType):
                yield from self._globals_read(name)
            elif step.opname == "STORE_SUBSCR" or (step.opcode in dis.hasname and name in _CHANGING_METHODS):
                self.changed.add(last_name.get(start))
            elif step.opname == "STORE_GLOBAL" or (step.opname.startswith("STORE_") and last_name.get(start) == name):
                self.changed.add(name)
            elif step.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR"):
                last_name[start] = name
            if step.opname == "LOAD_GLOBAL":
                yield name


def _is_users(module_globals: dict[str, Any]) -> bool:
    package = module_globals.get("__name__", "").partition(".")[0]
    is_installed = "-packages" in (module_globals.get("__file__") or "")
    return not (is_installed or package in sys.stdlib_module_names or package == "lightning_rl")
