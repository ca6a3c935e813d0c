"""A reply is right if it names the right field and no other of the form's. Its wording and case do not count."""

import re


def names_the_field(task: dict, answer: str) -> float:
    named = {label for label in task["labels"] if re.search(rf"\b{label}\b", answer, re.IGNORECASE)}
    return float(named == {task["answer"]})
