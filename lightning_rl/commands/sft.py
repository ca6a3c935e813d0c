"""The warm start's command."""

import ctypes
import os
import shlex
from argparse import Namespace
from pathlib import Path

from lightning_rl.commands.handlers import result_channel, settings_from
from lightning_rl.engines import launch, template
from lightning_rl.errors import InputError
from lightning_rl.learning import demonstrations
from lightning_rl.system.logs import BOLD, log
from lightning_rl.system.processes import DEFAULT_ENVIRONMENT

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def sft(arguments: Namespace) -> int:
    settings = settings_from(arguments)
    out = arguments.out or settings.learner.start_from or Path("runs/sft")
    if not (settings.model and settings.sft.data):
        raise InputError("Name the model with --model, and the run directory or the file to imitate with --data.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists. Remove it, or name another folder with --out.")
    examples = demonstrations.read(settings.sft.data, settings.sft.min_reward)
    log.info(f"Training {settings.model} to imitate {len(examples)} replies from {settings.sft.data}")

    gpu = launch.gpu_environment(launch.chosen_gpus(settings, list(launch.gpus()))[-1:])
    os.environ.update({**DEFAULT_ENVIRONMENT, **os.environ, **gpu})  # libraries read these as they are imported
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):  # but glibc read its MALLOC_ ones as the process began
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
    chat_template = template.run_template(settings.model, settings.chat_template)
    from lightning_rl.learning.learner.supervised import warm_start

    with result_channel(arguments.json) as show:
        losses = warm_start(settings, chat_template, examples, out)
        figures = {"examples": len(examples), "steps": len(losses), "first_loss": losses[0], "last_loss": losses[-1]}
        show(figures | {"adapter": str(out.absolute())})
    log.info(f"Go on from this adapter with: lightning-rl train --start-from {shlex.quote(str(out))}", extra=BOLD)
    return 0
