"""What an adapter is given. An adapter is a file with a function `adapt(kit)`, and imports nothing of ours.

A target is `module:name` or `module:Class.name`, and is changed once its module has been imported. A callback gets
the arguments of the target's call, by name. Whatever does not fit the installed version is reported and left out.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from importlib.machinery import PathFinder
from typing import Any

from . import context, outbound

Function = Callable[..., Any]
Callback = Callable[[dict[str, Any]], Any]
WhenImported = Callable[[str, Callable[[], None]], None]


class _Scope:
    """Gives a variable a value while the target runs."""

    def __init__(self, variable: ContextVar[Any] | None = None, value: Any = None) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> _Scope:
        self._token: Any = self._variable and self._variable.set(self._value)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if self._variable:
            with contextlib.suppress(ValueError):  # an abandoned coroutine is closed in another context
                self._variable.reset(self._token)

    def returned(self, result: Any) -> Any:
        return result


class _ToolCall(_Scope):
    """Makes the span of one run of a tool."""

    def __init__(self, name: str, call_id: str | None, failure: Function, signals: tuple[str, ...]) -> None:
        attributes = {"operation.name": "execute_tool", "tool.name": name, "tool.call.id": call_id}
        self._failure, self._signals = failure, signals
        self._span: dict[str, Any] = {
            "name": f"execute_tool {name}",
            "traceId": os.urandom(16).hex(),
            "spanId": os.urandom(8).hex(),
            "parentSpanId": (context.TOOL.get() or {}).get("spanId", ""),
            "startTimeUnixNano": str(time.time_ns()),
            "attributes": [
                {"key": f"gen_ai.{key}", "value": {"stringValue": _text(value)}}
                for key, value in {**attributes, "agent.name": context.agent_name()}.items()
                if value
            ],
        }
        super().__init__(context.TOOL, self._span)

    def returned(self, result: Any) -> Any:
        if error := self._failure(result):
            Kit.fail(error)
        return result

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        if isinstance(error, Exception) and not any(each.__name__ in self._signals for each in kind.__mro__):
            Kit.fail(error)
        super().__exit__(kind, error, trace)
        self._span["endTimeUnixNano"] = str(time.time_ns())
        if episode := context.runners_episode():
            context.send_spans(episode["url"], episode["key"], [self._span])  # at once: the process may be killed
        elif block := context.open_block():
            block.spans.append(self._span)


def _text(value: Any) -> str:
    return str(value)[:1000].encode(errors="replace").decode()


def _scoped(original: Function, scope: Function) -> Function:
    """A generator is in the scope only while it runs, and not while its caller does."""

    def function(*args: Any, **kwargs: Any) -> Any:
        with scope(args, kwargs) as entered:
            return entered.returned(original(*args, **kwargs))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        with scope(args, kwargs) as entered:
            return entered.returned(await original(*args, **kwargs))

    def generator(*args: Any, **kwargs: Any) -> Any:
        each_step, steps = scope(args, kwargs), original(*args, **kwargs)
        with contextlib.closing(steps):
            while True:
                try:
                    with each_step:
                        item = next(steps)
                except StopIteration as end:
                    return end.value
                yield item

    async def async_generator(*args: Any, **kwargs: Any) -> Any:
        each_step, steps = scope(args, kwargs), original(*args, **kwargs)
        try:
            while True:
                with each_step:
                    item = await steps.__anext__()
                yield item
        except StopAsyncIteration:
            pass
        finally:
            await steps.aclose()

    if inspect.isasyncgenfunction(original):
        return async_generator
    if inspect.isgeneratorfunction(original):
        return generator
    return coroutine if inspect.iscoroutinefunction(original) else function


class Kit:
    """The ways in which an adapter can change one library."""

    route = staticmethod(outbound.route)  # for a framework with its own HTTP client
    restore = staticmethod(outbound.restore)

    def __init__(self, library: str, when_imported: WhenImported) -> None:
        self._library, self._when_imported = library, when_imported

    def agent(self, target: str, name: Callback) -> None:
        """Model calls made while the target runs belong to the agent with that name."""
        self._around(target, lambda given: _Scope(context.AGENT, (name(given), context.tracked_agent())))

    def ask(self, target: str, name: Function) -> None:
        """For a framework that tracks its current agent: at each model call, `name` is given the target itself."""

        def found(owner: Any, attribute: str) -> None:
            context.agent_trackers.append(functools.partial(self._guarded(target, name), getattr(owner, attribute)))

        self._find(target, found)

    def tool(
        self, target: str, call: Callback, failure: Function = lambda _: None, signals: tuple[str, ...] = ()
    ) -> None:
        """The target runs a tool. `call` gives the tool's name and the call's id, or None for the id.

        The call has failed if `failure` of its result is true, or if it raises a class that `signals` does not name.
        """

        def scope(given: dict[str, Any]) -> _Scope | None:
            name, call_id = call(given)
            if (context.TOOL.get() or {}).get("name") == f"execute_tool {_text(name)}":
                return None  # the same call, seen by an outer target too
            return _ToolCall(_text(name), call_id, self._guarded(target, failure), signals)

        self._around(target, scope)

    @staticmethod
    def fail(error: Any) -> None:
        """Marks the running tool call as failed."""
        if span := context.TOOL.get():
            text = f"{type(error).__name__}: {error}" if isinstance(error, BaseException) else error
            span["status"] = {"code": 2, "message": _text(text)}

    def before(self, target: str, action: Callback) -> None:
        """Does something first, whenever the target is called in an episode."""

        def scope(given: dict[str, Any]) -> None:
            action(given)

        self._around(target, scope)

    def override(self, target: str, **attributes: Any) -> None:
        """Under the runner, sets attributes of the object whose method is called."""
        self.before(target, lambda given: context.runners_episode() and given["self"].__dict__.update(attributes))

    def switch_off(self, target: str, result: Any = None) -> None:
        """Under the runner, the target does nothing but return `result`."""
        self.replace(target, lambda real: lambda *a, **k: result if context.runners_episode() else real(*a, **k))

    def replace(self, target: str, replacement: Callable[[Function], Function]) -> None:
        """Puts `replacement(function)` in the function's place, and in that of each copy that its package imported."""

        def found(owner: Any, attribute: str) -> None:
            old = inspect.getattr_static(owner, attribute)
            function = getattr(old, "__func__", old)
            new = functools.wraps(function)(replacement(function))
            setattr(owner, attribute, type(old)(new) if isinstance(old, (classmethod, staticmethod)) else new)
            if not inspect.ismodule(owner):
                return
            for name, module in list(sys.modules.items()):
                if name.split(".")[0] == owner.__name__.split(".")[0] and vars(module).get(attribute) is old:
                    setattr(module, attribute, new)

        self._find(target, found)

    def _around(self, target: str, make: Callback) -> None:
        def replacement(original: Function) -> Function:
            signature, guarded = inspect.signature(original), self._guarded(target, make)

            def scope(args: Any, kwargs: Any) -> _Scope:
                if not (context.runners_episode() or context.open_block()):
                    return _Scope()
                try:
                    bound = signature.bind(*args, **kwargs)
                except TypeError:  # the target will say so itself
                    return _Scope()
                bound.apply_defaults()
                return guarded(bound.arguments) or _Scope()

            return _scoped(original, scope)

        self.replace(target, replacement)

    def _find(self, target: str, found: Callable[[Any, str], None]) -> None:
        module, _, path = target.partition(":")
        *owners, attribute = path.split(".")
        package, *parts = module.split(".")

        def resolve() -> None:
            found(functools.reduce(getattr, owners, sys.modules[module]), attribute)

        def check_then_wait() -> None:
            """A module that has been renamed would otherwise be waited for in silence."""
            folders = getattr(sys.modules[package], "__path__", [])
            for part in parts:
                if (spec := PathFinder.find_spec(part, list(folders))) is None:
                    raise ImportError(f"there is no module {module}")
                folders = getattr(spec.submodule_search_locations, "_path", spec.submodule_search_locations) or []
            self._when_imported(module, self._guarded(target, resolve))

        self._when_imported(package, self._guarded(target, check_then_wait))

    def _guarded(self, what: str, function: Function) -> Function:
        """The function, which reports an error and gives None where it would raise."""
        return _reporting(self._library, what)(function)


@contextlib.contextmanager
def _reporting(library: str, what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        context.notice(
            f"The adapter for {library} does not fit the installed version, and goes on without {what} "
            f"({type(error).__name__}: {error}). Agents' names, tool spans or the switch for a cache may be missing."
        )


def apply(library: str, file: str | None, when_imported: WhenImported) -> None:
    """Runs the adapter in `file`, or without a file our own for that library."""
    with _reporting(library, "all of it"):
        context.follow_threads()
        adapt = _load(library, file) if file else outbound.ADAPTERS[library]
        adapt(Kit(library, when_imported))


def _load(library: str, file: str) -> Callable[[Kit], None]:
    names: dict[str, Any] = {"__name__": f"{library} adapter", "__file__": file}
    with open(file, "rb") as source:
        exec(compile(source.read(), file, "exec", dont_inherit=True), names)
    return names["adapt"]
