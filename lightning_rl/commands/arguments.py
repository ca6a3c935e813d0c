"""The commands and their flags. A flag is a setting with dashes."""

import argparse
from collections.abc import Callable
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from lightning_rl.commands import help_screens
from lightning_rl.config import Settings
from lightning_rl.errors import InputError

_MODEL = ["model", "engine", "engine_key", "dtype", "gpus", "nodes", "max_context", "adapter_dir", "run_dir", "store"]
_GATEWAY = ["route", "max_cost", "max_tokens", "max_calls", "train_agents", "ignore_agents", "host", "port"]
_EPISODES = [
    *("tasks", "eval_tasks", "reward", "expected_field", "agent", "python", "answer", "workspace", "sandbox"),
    *("group_size", "timeout", "concurrency", "seed"),
]
_LEARNING = [
    "improve",
    "reference",
    "teacher",
    "steps",
    "batch_size",
    "credit",
    "branches",
    "staleness",
    "learner.start_from",
]
_IMITATION = ["sft.data", "sft.min_reward", "sft.epochs"]
FLAGS = {"Model": _MODEL, "Episodes": _EPISODES, "Learning": _LEARNING, "Gateway": _GATEWAY, "Imitation": _IMITATION}
_REPEATABLE = ("engine", "nodes", "reward", "route", "train_agents", "ignore_agents")

_DESCRIPTION = "Train the model behind an existing LLM agent with reinforcement learning, without changing the agent."
_LEARNING_HELP = """With --learn it also takes train's --improve, --credit (discounted here), --staleness (16) and
--start-from. For a gate on held-out tasks, give --eval-tasks, --reward and the agent's command."""


class _Parser(argparse.ArgumentParser):
    """Takes no abbreviated flags, keeps the line breaks of its help, and raises where argparse would exit."""

    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False, **options)
        self.first_screen: Callable[[], str] = self.format_help

    def print_help(self, file: Any = None) -> None:
        print(self.first_screen(), end="", file=file)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")


class _ShowAllFlags(argparse._HelpAction):
    """The action of --help-all."""

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        print(parser.format_help(), end="")
        parser.exit()


def _add_settings(parser: argparse.ArgumentParser, groups: tuple[str, ...]) -> None:
    parser.usage = "%(prog)s [CONFIG.toml] [flags]" + (" [-- AGENT COMMAND]" if "Episodes" in groups else "")
    _add_settings_file(parser, "config")
    # Each such command takes every flag, so that one command line can be reused. Help shows those that apply.
    for title, names in FLAGS.items():
        group = parser.add_argument_group(title) if title in groups else parser
        for setting in names:
            _add_flag(group, setting, is_shown=title in groups)


def _add_settings_file(parser: argparse.ArgumentParser, name: str) -> None:
    parser.add_argument(name, nargs="?", type=Path, help="a settings file; ./lightning-rl.toml by default")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="any setting of that file")
    parser.add_argument("--json", action="store_true", help="print the result as one JSON object")


def _add_flag(group: argparse._ActionsContainer, setting: str, is_shown: bool = True, help: str = "") -> None:
    table, _, key = setting.rpartition(".")
    field = (type(Settings.model_fields[table].default) if table else Settings).model_fields[key]
    is_stated = isinstance(field.default, int | float | str) and "default" not in str(field.description)
    default = f" (default: {field.default})" if is_stated else ""
    group.add_argument(
        "--" + key.replace("_", "-"),
        dest=setting,
        action="append" if setting in _REPEATABLE else "store",
        metavar=key.rpartition("_")[2].upper(),
        help=help or f"{field.description}{default}" if is_shown else argparse.SUPPRESS,
    )


def build() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    """The parser of the whole command line, and that of each command by its name."""
    parser = _Parser(prog="lightning-rl", description=_DESCRIPTION)
    parser.add_argument("--version", action="store_true", help="print the version")
    parser.set_defaults(handler="about:about")
    commands = parser.add_subparsers(metavar="COMMAND", dest="name")
    parser.first_screen = partial(help_screens.of_program, parser, commands._choices_actions)

    def command(name: str, handler: str, summary: str, *groups: str) -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary)
        added.set_defaults(handler=handler)
        if screen := help_screens.FIRST_SCREENS.get(name):
            added.first_screen = partial(help_screens.of_command, added, screen)
            added.add_argument("--help-all", action=_ShowAllFlags, help="show every flag and exit")
        added.add_argument("--verbose", action="store_true", help="say more, here and in the run's logs")
        if groups:
            _add_settings(added, groups)
        return added

    init = command("init", "init:init", "write a starter agent, tasks and settings that train as they are")
    init.add_argument("folder", nargs="?", type=Path, default=Path(), help="the current one by default")
    running = ("Model", "Episodes", "Gateway")
    summary = "try a few tasks with train's flags; say whether and how it can learn, and at what cost"
    command("plan", "handlers:plan", summary, *running, "Learning").add_argument(
        "--seconds", type=float, default=25, help="about how long to spend on attempts (default: 25)"
    )
    summary = "run the agent on tasks and learn; resumes a run directory"
    command("train", "handlers:train", summary, *running, "Learning").epilog = help_screens.EXAMPLE
    command("eval", "handlers:evaluate", "run the agent on tasks, record and score, learn nothing", *running)
    summary = "run the gateway, for agents that run elsewhere; with --learn, learn from their rewards"
    serve = command("serve", "handlers:serve", summary, "Model", "Gateway")
    serve.add_argument(
        "--learn", action="store_true", help="train on rewarded episodes, and promote what the gate passes"
    )
    serve.epilog = _LEARNING_HELP
    summary = "make episodes of calls that were logged elsewhere, with their scores"
    importing = command("import", "importing:import_logs", summary)
    importing.add_argument(
        "files", nargs="+", type=Path, metavar="FILE", help="requests and responses, OTLP, Langfuse or LangSmith"
    )
    _add_flag(importing, "run_dir")
    _add_flag(importing, "store")
    _add_flag(importing, "reward", help="judge, to have a model score the episodes")
    _add_settings_file(importing, "--config")
    importing.usage = "%(prog)s FILE... --run-dir RUN_DIR [flags]"
    command("doctor", "handlers:doctor", "check that an engine can be trained against", "Model")
    sft = command(
        "sft", "sft:sft", "train an adapter to imitate replies, for `train` to start from", "Model", "Imitation"
    )
    sft.add_argument("--out", type=Path, help="the adapter's folder; by default learner.start_from, or runs/sft")

    worker = command("worker", "worker:worker", "run a training run's episodes on this machine; it needs no torch")
    worker.add_argument("--url", action="append", required=True, help="one of the run's gateways; repeatable")
    worker.add_argument("--concurrency", type=int, default=32, metavar="N", help="episodes at once (default: 32)")
    worker.add_argument(
        "--directory", type=Path, help="the agent's folder; by default the trainer's path if it is here, else this one"
    )
    worker.add_argument("--python", help="the interpreter for --agent")
    worker.epilog = "The run needs --set runner.backend=workers, and both need the same LIGHTNING_RL_API_KEY."

    node = command("node", "node:node", "lend this machine's GPUs to a run elsewhere, for engines and the learner")
    node.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    node.add_argument("--port", type=int, default=8770, help="0 for a free one (default: 8770)")
    node.add_argument(
        "--directory", type=Path, default=Path("runs/node"), help="for logs and copied files (default: runs/node)"
    )
    node.epilog = "The run needs --nodes with this one's URL, and both need the same LIGHTNING_RL_API_KEY."

    def on_run(name: str, handler: str, summary: str) -> argparse.ArgumentParser:
        added = command(name, handler, summary)
        added.add_argument("run_dir", type=Path)
        added.add_argument("--json", action="store_true", help="print one JSON object")
        return added

    on_run("status", "status:status", "show how far a run has come, and what is wrong with it")
    compare = command("compare", "compare:compare", "compare runs with the first, task by task")
    compare.add_argument(
        "run_dirs", nargs="+", metavar="run_dir", help="or a sweep's folder. RUN_DIR@N takes version N"
    )
    compare.add_argument("--json", action="store_true", help="print one JSON object")
    ui = command("ui", "ui:ui", "show the dashboard of one run or several")
    ui.add_argument("run_dirs", nargs="+", type=Path, metavar="run_dir", help="or a sweep's folder")
    ui.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    ui.add_argument("--port", type=int, default=8766, help="0 for a free one (default: 8766)")
    replay = on_run("replay", "handlers:replay", "run an episode again, with its first calls answered from the record")
    replay.add_argument("episode", help="its id")
    replay.add_argument("--from", dest="point", type=int, metavar="K", help="sample anew from call K, counted from 0")
    replay.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="change one of the run's settings"
    )
    plugins = command("plugins", "plugins:plugins", "list the installed methods and their settings")
    plugins.add_argument("--json", action="store_true", help="print one JSON object")

    on_run("versions", "manage:versions", "list a run's versions, and the decisions about them")
    promote = on_run("promote", "manage:promote", "put a version into service, also while `serve` runs")
    promote.add_argument("number", nargs="?", type=int, metavar="VERSION", help="the latest by default")
    rollback = on_run("rollback", "manage:rollback", "return to an earlier version, also while `serve` runs")
    rollback.add_argument("number", nargs="?", type=int, metavar="VERSION", help="by default the one promoted before")
    delete = on_run("delete", "manage:delete", "remove episodes from the store for good")
    delete.add_argument("episodes", nargs="+", metavar="episode", help="their ids")

    export = command("export", "export:export", "write out a run's calls, its trained model or its prompt")
    export.add_argument("run_dir", type=Path)
    formats = ["transitions", "episodes", "sft", "dpo", "otlp", "prompt", "adapter", "merged", "gguf"]
    export.add_argument(
        "--format", required=True, choices=formats, help="adapter, merged and gguf are models; the rest are text"
    )
    export.add_argument("--min-reward", type=float, metavar="REWARD", help="of the episodes in the format sft")
    export.add_argument(
        "--credit", metavar="NAME", help="compute advantages with this method, in place of those trained"
    )
    export.add_argument("--out", type=Path, metavar="PATH", help="a file in place of stdout, or the model's folder")
    export.add_argument(
        "--policy-version",
        type=int,
        metavar="N",
        help="of a model or prompt; by default the promoted one, else the latest",
    )
    export.add_argument("--agent", metavar="NAME", help="only this agent's calls, or its own adapter")
    export.add_argument("--scope", help="of the live examples in the format prompt; by default those without one")
    return parser, dict(commands.choices)


def _advice(unknown_flag: str, command: argparse.ArgumentParser) -> str:
    flags = command._option_string_actions
    if nearest := get_close_matches(unknown_flag, flags, n=1, cutoff=0.75):
        return f"Did you mean {nearest[0]!r}?"
    if "--set" in flags:
        return f"See {'--help-all' if '--help-all' in flags else '--help'}; other settings are given with --set."
    return f"Use it as: {' '.join(command.format_usage().split()[1:])}"


def parse(argv: list[str]) -> argparse.Namespace:
    split = argv.index("--") if "--" in argv else len(argv)
    parser, commands = build()
    arguments, unknown = parser.parse_known_args(argv[:split])
    arguments.command, arguments.print_help = argv[split + 1 :], parser.print_help
    if unknown and unknown[0].startswith("-"):
        flag = unknown[0].partition("=")[0]
        raise InputError(f"There is no flag {flag}. {_advice(flag, commands.get(arguments.name, parser))}")
    if unknown:
        raise InputError(f"What is {unknown[0]!r}? The agent's command goes last, after ` -- `.")
    return arguments
