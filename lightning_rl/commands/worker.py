"""The command that runs episodes for a trainer elsewhere."""

import contextlib
from argparse import Namespace

from lightning_rl.config import server_url
from lightning_rl.episodes.remote.worker import work
from lightning_rl.errors import InputError
from lightning_rl.system.concurrency import interruptible
from lightning_rl.system.keys import KEY_VARIABLE, key_in_environment


def worker(arguments: Namespace) -> int:
    urls = {url: server_url(url) for given in arguments.url for url in given.split(",")}
    if wrong := [given for given, url in urls.items() if not url]:
        raise InputError(f"--url {wrong[0]} must be a gateway's address, such as http://trainer:8765.")
    if arguments.concurrency < 1:
        raise InputError("--concurrency must be at least 1.")
    if not (key := key_in_environment()):
        raise InputError(f"Set {KEY_VARIABLE} to the key that the run was started with.")
    with contextlib.suppress(KeyboardInterrupt):
        interruptible(work([*urls.values()], key, arguments.concurrency, arguments.directory, arguments.python))
    return 0
