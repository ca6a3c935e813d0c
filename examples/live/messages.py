"""Generated messages, each with its right team. Run it to write the gate's tasks and the held-out ones."""

import itertools
import json
import random
from pathlib import Path

THINGS = ["kettle", "radio", "bike", "desk", "phone", "camera", "toaster", "printer", "heater", "watch", "fan", "drill"]
TROUBLES = {
    "billing": [
        "I want a refund for the {}",
        "the invoice for my {} is wrong",
        "my card was declined for the {}",
        "the {} cost more than you said",
        "I need a receipt for the {}",
        "the discount on the {} is missing",
    ],
    "shipping": [
        "my {} has not arrived",
        "the courier lost my {}",
        "when will the {} be delivered",
        "the {} went to the wrong street",
        "I need tracking for my {}",
        "the {} is stuck at customs",
    ],
    "account": [
        "I forgot my password after ordering a {}",
        "my profile does not list the {}",
        "change the email on my {} order",
        "I got locked out while buying a {}",
        "delete my data about the {}",
        "my username was refused in the {} app",
    ],
    "repairs": [
        "my {} will not turn on",
        "the {} makes a loud noise",
        "a part fell off my {}",
        "the {} stopped working",
        "there is a crack in my {}",
        "my {} smells of smoke",
    ],
}
OPENINGS = ["", "Hi, ", "Hello, ", "Sorry, ", "Urgent: ", "Help, ", "Once more, "]
ENDINGS = [".", "!", ". Thanks.", ". Please help."]


def split() -> tuple[list[dict], list[dict], list[dict]]:
    """The gate's tasks, the held-out ones and the traffic. No two share a trouble with the same thing."""
    rng = random.Random(0)
    cases = [(team, text.format(thing)) for team, texts in TROUBLES.items() for text in texts for thing in THINGS]
    rng.shuffle(cases)

    def worded(chosen: list[tuple[str, str]], count: int) -> list[dict]:
        forms = list(itertools.product(chosen, OPENINGS, ENDINGS))
        return [{"message": a + text + z, "answer": team} for (team, text), a, z in rng.sample(forms, count)]

    return worded(cases[:60], 100), worded(cases[60:120], 200), worded(cases[120:], 4000)


if __name__ == "__main__":
    for name, tasks in zip(("gate", "held_out"), split(), strict=False):
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(task) + "\n" for task in tasks))
