"""Adapts a library as soon as it has been imported. Every process of an episode loads this, so it loads little."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence
    from typing import Any


class _Watcher:
    """An import finder that lets the other finders do the work."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[], None]]] = {}
        self._finding: set[tuple[int, str]] = set()

    def imported(self, name: str) -> None:
        for action in self.waiting.pop(name, []):
            action()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.waiting:
            return None
        from threading import get_ident

        if (search := (get_ident(), name)) in self._finding:  # a finder that works like this one asks us again
            return None
        self._finding.add(search)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._finding.discard(search)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, name)  # type: ignore[assignment]
        return spec


class _Loader:
    """Stands in for a module's real loader, to tell the watcher when the module has run."""

    def __init__(self, loader: Any, name: str) -> None:
        self._loader, self._name = loader, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        _watcher.imported(self._name)


_watcher = _Watcher()


def when_imported(name: str, action: Callable[[], None]) -> None:
    spec: Any = getattr(sys.modules.get(name), "__spec__", None)
    midway = getattr(spec, "_initializing", False)
    if name in sys.modules and not midway:
        return action()
    _watcher.waiting.setdefault(name, []).append(action)
    if midway:  # its loader is already running, and the only sign of its end is that importlib clears this flag
        kind = type(spec)

        def watch(spec: Any, attribute: str, value: Any) -> None:
            object.__setattr__(spec, attribute, value)
            if attribute == "_initializing" and not value:
                spec.__class__ = kind
                if name in sys.modules:
                    _watcher.imported(name)

        spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": watch})


def installed() -> bool:
    return _watcher in sys.meta_path


def install(adapters: Iterable[Sequence[str]]) -> None:
    """Each adapter is the name of a module, and the file that adapts it. A second call does nothing."""
    if installed():
        return
    sys.meta_path.insert(0, _watcher)

    def adapt_when_imported(name: str, file: str | None) -> None:
        def adapt() -> None:
            from . import kit

            kit.apply(name, file, when_imported)

        when_imported(name, adapt)

    for name in ("httpx", "httpx2", "dotenv"):
        adapt_when_imported(name, None)
    for name, file in adapters:
        adapt_when_imported(name, file)
