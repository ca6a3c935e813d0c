"""Writes a starter project: an agent, its tasks and its settings."""

import json
import random
import shlex
from argparse import Namespace
from pathlib import Path

from lightning_rl.errors import InputError

_STARTER = Path(__file__).parent / "starter"
_NAMES = ["Ada", "Ben", "Carla", "Dev", "Elena", "Femi", "Grace", "Hugo", "Ines", "Jon", "Kira", "Liam", "Mona", "Noah"]
_CITIES = ["Paris", "Lagos", "Tokyo", "Lima", "Oslo", "Cairo", "Delhi", "Rome", "Boston", "Sydney", "Madrid", "Berlin"]
_DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
_MESSAGES = [
    "Hi, this is {name}. I need a flight from {origin} to {destination} on {day}.",
    "{name} wants to get to {destination} on {day}, leaving from {origin}.",
    "On {day} I leave {origin} for {destination}. Please book it. Thanks, {name}",
    "Book {name} a seat to {destination} from {origin} for {day}.",
]


def tasks(count: int = 300) -> list[dict[str, str]]:
    """Generated booking requests, each with the city that the traveller is going to."""
    rng, found = random.Random(0), dict[str, str]()
    while len(found) < count:
        origin, destination = rng.sample(_CITIES, 2)
        details = {"name": rng.choice(_NAMES), "day": rng.choice(_DAYS), "origin": origin, "destination": destination}
        found[rng.choice(_MESSAGES).format(**details)] = destination
    return [{"message": message, "answer": answer} for message, answer in found.items()]


def init(arguments: Namespace) -> int:
    folder: Path = arguments.folder
    files = {name: (_STARTER / name).read_text() for name in ("agent.py", "lightning-rl.toml")}
    files["tasks.jsonl"] = "".join(json.dumps(task) + "\n" for task in tasks())
    if taken := [name for name in files if (folder / name).exists()]:
        raise InputError(f"{folder / taken[0]} already exists. Name another folder: lightning-rl init my-agent")
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_text(text)
    move = "" if folder == Path() else f"cd {shlex.quote(str(folder))} && "
    print(f"Wrote {', '.join(files)}. To see whether the agent can learn, and how long that takes:")
    print(f"  {move}lightning-rl plan\nThen train it with:\n  lightning-rl train")
    return 0
