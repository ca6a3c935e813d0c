"""What a process tells the person watching it, on stderr, through the standard `logging`."""

import logging
import re
import sys

from lightning_rl.text import printable

log = logging.getLogger("lightning_rl")
BOLD = {"style": "bold"}
"""An `extra` for the lines that people look for."""


def once(name: str) -> dict[str, str]:
    """An `extra`: of the lines that share a name, only the first is shown."""
    return {"once": name}


class _Terminal(logging.Handler):
    """Writes through rich's console, so that lines appear above a progress bar."""

    def __init__(self) -> None:
        import rich

        super().__init__()
        rich.reconfigure(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._console = rich.get_console()
        self._shown: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (name := getattr(record, "once", "")) not in self._shown:
            self._shown |= {name} - {""}
            usual = {logging.DEBUG: "dim", logging.INFO: None}.get(record.levelno, "yellow")
            self._console.print(printable(self.format(record)), style=getattr(record, "style", usual))


def log_to_terminal(verbose: bool = False) -> None:
    """For a command. With `verbose`, each line has its time and source, and there are more of them."""
    try:
        _use(_Terminal(), verbose, stamped=verbose)
    except ImportError:  # a worker can be installed without rich
        _use(logging.StreamHandler(sys.stderr), verbose, stamped=verbose)


def log_to_file(verbose: bool) -> None:
    """For a child process, whose stderr is its file in the run's `logs`."""
    _use(logging.StreamHandler(sys.stderr), verbose, stamped=True)


def _use(handler: logging.Handler, verbose: bool, stamped: bool) -> None:
    handler.setFormatter(logging.Formatter("%(asctime)s %(module)s: %(message)s" if stamped else None))
    log.handlers, log.propagate, log.disabled = [handler], False, False
    log.setLevel(logging.DEBUG if verbose else logging.INFO)


def is_verbose() -> bool:
    return log.isEnabledFor(logging.DEBUG)


def brief(text: str, width: int = 160) -> str:
    """The text on one line, with its middle left out if it is long."""
    text = re.sub(r"\s+", " ", text).strip()
    return text if len(text) <= width else f"{text[: width // 2]} ... {text[-width // 2 :]}"


def figure(value: float | None) -> str:
    return "none" if value is None else f"{value:.3f}"


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
