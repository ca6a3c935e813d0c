"""Writes out a run's records as lines of JSON, or its policy as a model."""

import os
import shlex
import shutil
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path

import msgspec
import orjson

from lightning_rl.config import Settings
from lightning_rl.engines.launch import lora_flags, model_flags
from lightning_rl.engines.template import TEMPLATE_FILE
from lightning_rl.errors import InputError, suggest
from lightning_rl.gateway.tracing import otlp
from lightning_rl.gateway.tracing.spans import call_span, episode_span
from lightning_rl.learning import demonstrations
from lightning_rl.learning.credit import Credit
from lightning_rl.records import Json, Status
from lightning_rl.store import Store
from lightning_rl.store.directory import chosen_version, whole_groups


def export(arguments: Namespace) -> int:
    with closing(Store(arguments.run_dir)) as store:
        settings = Settings.model_validate(store.state.settings)
        if arguments.format in ("adapter", "merged"):
            _write_model(store, settings, arguments)
        else:
            _write_lines(LINES[arguments.format](store, settings, arguments), arguments.out, arguments.run_dir)
    return 0


def _encoded(lines: Iterator[Json]) -> Iterator[bytes]:
    line = None
    for line in lines:
        yield orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE)
    if line is None:
        print("Nothing in the run fits this format and these flags.", file=sys.stderr)


def _write_lines(lines: Iterator[Json], out: Path | None, run_dir: Path) -> None:
    encoded = _encoded(lines)
    if out is None:
        sys.stdout.buffer.writelines(encoded)
        return
    if out.is_dir() or out.resolve() in [path.resolve() for path in run_dir.glob("store.*")]:
        raise InputError(f"--out {out} is a folder or the run's own store. Name a new file.")
    if out.exists() and not out.is_file():  # such as /dev/stdout
        with out.open("wb") as file:
            file.writelines(encoded)
        return
    out.parent.mkdir(parents=True, exist_ok=True)
    draft = out.with_name(f".{out.name}.{os.getpid()}")  # a failed export leaves an earlier one whole
    try:
        with draft.open("wb") as file:
            file.writelines(encoded)
        draft.replace(out)
    finally:
        draft.unlink(missing_ok=True)


def transitions(store: Store, settings: Settings, arguments: Namespace) -> Iterator[Json]:
    weights, state = settings.reward_weights, dict[str, Json]()
    credit = (
        Credit(settings.model_copy(update={"credit": arguments.credit, "selection": [], "branches": 0}))
        if arguments.credit
        else None
    )
    ignored = 0
    for group in whole_groups(store):
        credited = (
            credit.assign([[each for each in group if each.status != Status.INTERRUPTED]], state) if credit else None
        )
        ignored += credited.ignored_call_rewards if credited else 0
        for episode in group:
            for call in (call for call in episode.calls if arguments.agent in (None, call.agent)):
                yield {
                    "episode_id": episode.id,
                    "task_id": episode.task_id,
                    "agent": call.agent,
                    "index": call.index,
                    "response_id": call.response_id,
                    "policy_version": call.policy_version,
                    "messages": call.messages,
                    "response": call.response,
                    "prompt_ids": call.prompt_ids,
                    "response_ids": call.response_ids,
                    "logprobs": call.logprobs,
                    "reward": episode.total(weights, call.agent, call.response_id),
                    "episode_reward": episode.total(weights, call.agent),
                    "advantage": credited.advantages.get(call.id) if credited else call.advantage,
                    "skipped": call.skipped,
                    "tools": call.tools,
                    "sampling": call.sampling,
                    "finish_reason": call.finish_reason,
                    "phase": episode.phase,
                    "step": episode.trained_step,
                }
    if ignored:
        print(
            f"The credit method {arguments.credit!r} ignores rewards given to single calls; there are {ignored}.",
            file=sys.stderr,
        )


def episodes(store: Store, settings: Settings, arguments: Namespace) -> Iterator[Json]:
    shown = (
        *("task_id", "group_id", "phase", "attempt", "policy_version", "status", "fault", "error", "exit_code"),
        *("answer", "reward", "stderr", "started", "ended", "parent_id", "branch_point", "diverged"),
    )
    for group in whole_groups(store):
        for episode in group:
            counts = {"calls": len(episode.calls), "step": episode.trained_step}
            rewards = {"rewards": msgspec.to_builtins(episode.rewards)}
            yield {"episode_id": episode.id, **{name: getattr(episode, name) for name in shown}, **counts, **rewards}


def traces(store: Store, settings: Settings, arguments: Namespace) -> Iterator[Json]:
    for group in whole_groups(store):
        for episode in group:
            calls = [call_span(call, episode) for call in episode.calls]
            yield otlp.encode([episode_span(episode), *calls, *store.spans(episode.trace_id)])


LINES: dict[str, Callable[[Store, Settings, Namespace], Iterator[Json]]] = {
    "transitions": transitions,
    "episodes": episodes,
    "otlp": traces,
    "sft": lambda store, _, arguments: demonstrations.best_calls(store, arguments.min_reward, arguments.agent),
    "dpo": lambda store, _, arguments: demonstrations.preferences(store, arguments.agent),
}


def _write_model(store: Store, settings: Settings, arguments: Namespace) -> None:
    run_dir, out = arguments.run_dir, arguments.out
    if out is None or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
        raise InputError(f"--format {arguments.format} needs --out, with a new or empty folder.")
    version = chosen_version(store, run_dir, arguments.policy_version)
    if not (version.adapters or version.weights):
        raise InputError(f"Version {version.number} of {run_dir} is the base model: no step has changed it.")
    if version.weights and arguments.format == "adapter":
        raise InputError(f"{run_dir} trained full weights, so it has no adapter. Use --format merged.")
    role = settings.role(arguments.agent) if arguments.agent or len(settings.roles) > 1 else settings.roles[0]
    if role is None:
        raise InputError(
            f"Name one of the trained agents with --agent. {suggest(arguments.agent or '', settings.train_agents)}"
        )
    adapter = run_dir / version.adapters[role] if version.adapters else None
    template = (run_dir / TEMPLATE_FILE).read_text()
    out = out.absolute()
    if adapter and arguments.format == "adapter":
        shutil.copytree(adapter, out, dirs_exist_ok=True)
        (out / TEMPLATE_FILE).write_text(template)
        served = [str(settings.model), *lora_flags(settings.learner.lora_rank), "--lora-modules", f"policy={out}"]
    else:
        from lightning_rl.learning.learner.merge import write_merged

        write_merged(
            str(settings.model), run_dir / version.weights if version.weights else None, adapter, template, out
        )
        served = [str(out), "--served-model-name", "policy"]
    command = ["vllm", "serve", *served, "--host", "127.0.0.1", *model_flags(settings, out / TEMPLATE_FILE)]
    print(
        f"Wrote version {version.number} to {out}. To serve it as the model `policy`, without lightning-rl:",
        file=sys.stderr,
    )
    print(shlex.join(command))
