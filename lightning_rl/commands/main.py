"""The command line. Each command imports what it needs only when it runs, so that --help and status are quick."""

import errno
import os
import re
import sys
from importlib import import_module

from lightning_rl.commands.arguments import parse
from lightning_rl.errors import InputError, RunError, StoreError
from lightning_rl.system.logs import log_to_terminal
from lightning_rl.text import printable

_STORE_FAILED = "Is its disk or its server failing? The same command resumes the run."
_DISK_FULL = "The disk is full. Nothing that was acknowledged is lost: make room, and the same command resumes the run."
_MACHINE_TROUBLE = {
    errno.ENOSPC: _DISK_FULL,
    errno.EDQUOT: _DISK_FULL,
    errno.EMFILE: "Too many files are open. Raise the limit with `ulimit -n`, or lower --concurrency.",
    errno.ENFILE: "Too many files are open on this machine. Lower --concurrency.",
    errno.ENOMEM: "The machine is out of memory. Lower --concurrency.",
}


def main() -> None:
    if sys.getfilesystemencoding() != "utf-8" and os.environ.get("PYTHONUTF8") != "1":
        # Tasks hold any text, and must reach commands, files and agents whatever the shell's locale is.
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONUTF8": "1"})
    try:
        arguments = parse(sys.argv[1:])
        log_to_terminal(vars(arguments).get("verbose", False))
        module, function = arguments.handler.split(":")
        code = getattr(import_module(f"lightning_rl.commands.{module}"), function)(arguments)
        sys.stdout.flush()
    except InputError as error:
        code = _fail(str(error), 2)
    except RunError as error:
        code = _fail(str(error), 1)
    except BrokenPipeError:  # as in `export | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        code = 0
    except StoreError as error:
        code = _fail(
            _DISK_FULL
            if re.search("disk is full|No space left", str(error))
            else f"The run's store failed: {error}. {_STORE_FAILED}",
            1,
        )
    except OSError as error:
        code = _fail(_MACHINE_TROUBLE.get(error.errno or 0, str(error)), 1)
    except KeyboardInterrupt:
        code = 130
    sys.exit(code)


def _fail(message: str, code: int) -> int:
    print(f"error: {printable(message)}", file=sys.stderr)
    return code
