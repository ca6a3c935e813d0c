"""Lays a command's settings over what its run directory remembers, and over the command's own defaults."""

import os
import secrets
import time
from pathlib import Path

from lightning_rl import config
from lightning_rl.commands import settings_files, sweep_folders
from lightning_rl.hooks import check_configured
from lightning_rl.records import Json
from lightning_rl.store.directory import remembered
from lightning_rl.system.keys import PASSWORD_VARIABLE, without_password
from lightning_rl.system.logs import log

_DEFAULTS: dict[str, Json] = {
    "train": {"group_size": 8, "max_tokens": 1024, "max_calls": 100},
    "eval": {"group_size": 1, "max_tokens": 1024, "max_calls": 100},
    "serve": {"port": 8765, "max_calls": 10_000, "credit": "discounted", "staleness": 16},
}
_DEFAULTS_FOR_A_PROMPT: dict[str, Json] = {
    "train": {"group_size": 4},
    "serve": {"live": {"batch_episodes": 16}, "gate": {"every": 1}},
}
"""One success makes an example, and a hosted model's calls cost money."""
_ABOUT_THE_POLICY = (
    *("model", "engine", "dtype", "max_context", "train_agents", "ignore_agents"),
    *("learner", "vllm", "adapter_dir", "reward_weights", "chat_template_kwargs", "redaction", "improve", "prompt"),
    "image_processor_kwargs",
)
_ABOUT_THE_EPISODES = (
    *("command", "agent", "python", "directory", "workspace", "answer", "sandbox", "isolation", "environment"),
    *("reward", "expected_field", "success_above", "reference", "max_tokens", "max_calls", "route", "max_cost"),
    *("timeout", "evaluation", "shaping", "failure_reward", "score_unfinished", "fork"),
)


def usual_run_dir(command: str) -> Path:
    name = f"eval-{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}" if command == "eval" else command
    return Path.cwd() / "runs" / name


def _swept(command: str, run_dir: Path, stored: Json, given: Json) -> Json:
    """What a sweep chose for this run, as far as the command takes it up and no flag says otherwise."""
    membership, fixed = sweep_folders.membership(run_dir), settings_files.fixed_by(given)
    names = {*membership.swept} - fixed if membership else set()
    names |= {"directory"} if names & {"command", "agent"} else set()
    chosen = settings_files.merged(
        *(
            settings_files.nested(name, value)
            for name, value in settings_files.dotted(stored)
            if name not in fixed and any(f"{name}.".startswith(f"{each}.") for each in names)
        )
    )
    if command == "eval":
        return {name: value for name, value in chosen.items() if name not in ("group_size", "tasks")}
    return {name: value for name, value in chosen.items() if command == "train" or name in _ABOUT_THE_POLICY}


def _inherited(command: str, stored: Json, values: Json, swept: Json) -> Json:
    """What the command takes over from the run directory's settings. `values` are those of its file and flags."""
    names_agent = bool(values.get("command") or values.get("agent"))
    if command == "train":
        return {} if names_agent else stored
    names = set(_ABOUT_THE_POLICY)
    if command == "eval" and not names_agent:
        names.update(_ABOUT_THE_EPISODES)
    if stored.get("improve") == "prompt" and not values.keys() & {"model", "engine", "route"}:
        names.add("route")  # there it names the policy
    if "model" in values.keys() - swept.keys() and stored.get("model") != values["model"]:
        names.remove("engine")  # it serves the run's model
    kept = {name: value for name, value in stored.items() if name in names}
    plugins = _plugins_named_by(kept)
    return kept | {"methods": {name: table for name, table in stored.get("methods", {}).items() if name in plugins}}


def _plugins_named_by(inherited: Json) -> set[str]:
    """As the table `methods` knows them."""
    named = [inherited.get(name) or [] for name in ("redaction", "reward", "shaping", "environment")]
    named.append(inherited.get("prompt", {}).get("methods", []))
    return {Path(name).stem for names in named for name in ([names] if isinstance(names, str) else names)}


def _without_unused(command: str, settings: config.Settings) -> config.Settings:
    """One settings file serves every command, so each drops what is meant for another."""
    unused: Json = {} if command == "serve" else {"learn": False}
    if command != "train" and not (command == "serve" and settings.learn and settings.improves_prompt):
        unused["teacher"] = None
    if command in ("doctor", "sft"):  # they have no episodes to keep
        unused["store"] = None
    if command == "serve" and not settings.learn:
        unused |= {"command": [], "agent": None}
    return settings.model_copy(update=unused)


def resolve(command: str, file: Json, given: Json) -> config.Settings:
    """`given` holds the flags. Paths in both it and `file` are already absolute."""
    file = {name: value for name, value in file.items() if name != settings_files.SWEEP}
    if command == "eval":
        # A file written for training: its groups and its training tasks are not what an evaluation wants.
        replaced = {"group_size", "tasks"} if "eval_tasks" in file | given else {"group_size"}
        file = {name: value for name, value in file.items() if name not in replaced}
    values = settings_files.merged(file, given)
    if isinstance(values.get("store"), str):
        values["store"], password = without_password(values["store"])
        os.environ.update({PASSWORD_VARIABLE: password} if password else {})
    run_dir = values.setdefault("run_dir", str(usual_run_dir(command)))

    stored, training = remembered(Path(str(run_dir)))
    swept = _swept(command, Path(str(run_dir)), stored, given)
    if command == "eval" and "tasks" not in given and training:
        values.pop("tasks", None)  # the run's own held-out tasks, and not those that it learnt from
    chosen = settings_files.merged(_inherited(command, stored, values, swept), values, swept)
    for_prompt = _DEFAULTS_FOR_A_PROMPT.get(command, {}) if chosen.get("improve") == "prompt" else {}
    settings: config.Settings = config.validated(
        config.Settings, settings_files.merged(_DEFAULTS.get(command, {}), for_prompt, chosen)
    )
    if tables := values.get("methods", {}):  # an inherited one may be that of a plugin which a flag has replaced
        check_configured(tables, settings.plugins)
    for name in sorted(tables.keys() - {Path(name).stem for name in settings.plugins}):
        keys = ", ".join(f"methods.{name}.{key}" for key in settings.methods[name])
        log.warning(f"The plugin {name!r} is not in use, so its settings have no effect: {keys}.")
    return _without_unused(command, settings)
