"""The warm start's command."""

import shlex
import shutil
from argparse import Namespace
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp

from lightning_rl.commands.flags import written_settings
from lightning_rl.commands.output import result_channel
from lightning_rl.commands.settings import resolve
from lightning_rl.config import LearnerSettings, Settings, WeightSettings
from lightning_rl.engines import launch, memory, template
from lightning_rl.engines.nodes.client import taken_nodes
from lightning_rl.errors import InputError
from lightning_rl.learning import demonstrations
from lightning_rl.learning.learner.calls import LearnerSpec
from lightning_rl.learning.learner_process import LearnerProcess
from lightning_rl.learning.warm_start import Checkpoint, WarmStart
from lightning_rl.records import Json
from lightning_rl.store.directory import locked
from lightning_rl.system.concurrency import interruptible
from lightning_rl.system.logs import BOLD, log
from lightning_rl.system.processes import Children

_SHARED_WITH_TRAIN = {"lora_rank", "lora_alpha", "device", "token_budget", "gradient_checkpointing"}
_SHARED_WITH_TRAIN |= {"ranks", "parallel", "timeout", "max_call_tokens"}
"""Of the learner's settings. The others are about reinforcement learning."""


def sft(arguments: Namespace) -> int:
    settings = resolve("sft", *written_settings(arguments))
    out = arguments.out or settings.learner.start_from or Path("runs/sft")
    if not (settings.model and settings.sft.data):
        raise InputError("Name the model with --model, and the run directory or the file to imitate with --data.")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already exists. Remove it, or name another folder with --out.")
    examples = demonstrations.read(settings.sft.data, settings.sft.min_reward)
    log.info(f"Training {settings.model} to imitate {len(examples)} replies from {settings.sft.data}")
    with result_channel(arguments.json) as show:
        done: Checkpoint = interruptible(_train(settings, examples, out.resolve()), "The same command resumes it.")
        show(
            {
                "examples": len(examples),
                "steps": len(done.losses),
                "first_loss": done.losses[0],
                "last_loss": done.losses[-1],
                "held_out_loss": done.held_out_losses.get(len(done.losses)),
                "adapter": str(out.absolute()),
            }
        )
    log.info(f"Go on from this adapter with: lightning-rl train --start-from {shlex.quote(str(out))}", extra=BOLD)
    return 0


async def _train(settings: Settings, examples: list[Json], out: Path) -> Checkpoint:
    """Works beside `out`, which gets the adapter only once it is finished."""
    shared = settings.learner.model_dump(include=_SHARED_WITH_TRAIN, exclude_defaults=True)
    own = WeightSettings(
        **settings.model_dump(include={"model", "dtype", "seed", "max_context", "chat_template_kwargs", "sft"}),
        **settings.model_dump(include={"image_processor_kwargs"}, exclude_defaults=True),
        learner=LearnerSettings(**shared, learning_rate=settings.sft.learning_rate),
    )
    chat_template = template.run_template(str(settings.model), settings.chat_template)
    with locked(folder := out.with_name(f"{out.name}.unfinished"), "--out"):
        (folder / template.TEMPLATE_FILE).write_text(chat_template)
        async with AsyncExitStack() as stack:
            nodes = await taken_nodes(settings, await stack.enter_async_context(aiohttp.ClientSession()), stack)
            gpus = launch.gpus()
            placement = launch.place(settings, True, list(gpus), [node.machine for node in nodes], serves=False)
            estimate = memory.checked(settings, placement, gpus, learns=True)
            stack.push_async_callback((children := Children(folder)).close)
            learner = LearnerProcess(LearnerSpec(own, folder), children, placement, estimate, nodes)
            job = WarmStart(own, learner, folder, examples)
            shutil.copytree(await job.run(), out, dirs_exist_ok=True)
        shutil.rmtree(folder)
    return job.reached
