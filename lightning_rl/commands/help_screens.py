"""What --help shows: the few commands or flags that a newcomer needs, and an example. --help-all shows every flag."""

import argparse
from collections.abc import Iterable
from typing import NamedTuple

MAIN_COMMANDS = ("init", "plan", "train", "status", "ui", "eval", "serve", "export")
"""In the order in which a first run meets them."""

EXAMPLE = """example:
  lightning-rl train --model HuggingFaceTB/SmolLM2-135M-Instruct \\
      --tasks tasks.jsonl --reward exact -- python my_agent.py {question}"""
_GETTING_STARTED = f"""{EXAMPLE}

To try it without an agent of your own: lightning-rl init my-agent
For a command's flags: lightning-rl COMMAND --help"""
_FIELDS = "In the agent's command, {question} stands for that field of each task."
_MORE = "Settings can also stand in CONFIG.toml, by default ./lightning-rl.toml.\nFor every flag: %(prog)s --help-all"


class FirstScreen(NamedTuple):
    """Of a command that has too many flags to show at once."""

    flags: tuple[str, ...]
    example: str


FIRST_SCREENS = {
    "plan": FirstScreen(
        ("--model", "--tasks", "--reward", "--agent", "--seconds"),
        EXAMPLE.replace("lightning-rl train", "lightning-rl plan"),
    ),
    "train": FirstScreen(
        ("--model", "--tasks", "--reward", "--agent", "--steps", "--run-dir"),
        EXAMPLE,
    ),
    "eval": FirstScreen(
        ("--run-dir", "--model", "--tasks", "--reward", "--agent"),
        """examples, for a trained run and for any model:
  lightning-rl eval --run-dir runs/train
  lightning-rl eval --model HuggingFaceTB/SmolLM2-135M-Instruct \\
      --tasks tasks.jsonl --reward exact -- python my_agent.py {question}""",
    ),
    "serve": FirstScreen(
        ("--run-dir", "--model", "--port", "--learn"),
        """example, and then in the agent's shell:
  lightning-rl serve --run-dir runs/train
  export OPENAI_BASE_URL=http://127.0.0.1:8765/v1 OPENAI_API_KEY=unused""",
    ),
    "sft": FirstScreen(
        ("--model", "--data", "--min-reward", "--epochs", "--out"),
        """example, whose adapter `train --start-from runs/sft` takes up:
  lightning-rl sft --model HuggingFaceTB/SmolLM2-135M-Instruct \\
      --data conversations.jsonl""",
    ),
}


def of_program(parser: argparse.ArgumentParser, commands: list[argparse.Action]) -> str:
    """`commands` are the entries of argparse's own list of them."""
    others = {each.dest: each for each in commands}
    main = [others.pop(name) for name in MAIN_COMMANDS]
    return _screen(parser, {"main commands": main, "more commands": others.values()}, _GETTING_STARTED)


def of_command(parser: argparse.ArgumentParser, screen: FirstScreen) -> str:
    flags = [parser._option_string_actions[flag] for flag in screen.flags]
    notes = f"{_FIELDS}\n{_MORE}" if "{question}" in screen.example else _MORE
    return _screen(parser, {"main flags": flags}, f"{screen.example}\n\n{notes}")


def _screen(parser: argparse.ArgumentParser, sections: dict[str, Iterable[argparse.Action]], ending: str) -> str:
    formatter = parser._get_formatter()
    formatter.add_usage(parser.usage, parser._actions, [])
    formatter.add_text(parser.description)
    for title, actions in sections.items():
        formatter.start_section(title)
        formatter.add_arguments(actions)
        formatter.end_section()
    formatter.add_text(ending)
    return formatter.format_help()
