"""Generates word problems (train.jsonl, held_out.jsonl) and bare sums that show the format (demonstrations.jsonl).

The first argument, if any, is the number of demonstrations.
"""

import json
import random
import sys
from pathlib import Path

from agent import OPERATORS, calculate
from autogen_core.tools import FunctionTool

NAMES = ["Ada", "Ben", "Carla", "Dev", "Elena", "Femi", "Grace", "Hugo"]
THINGS = ["apples", "coins", "books", "stamps", "pens", "shells", "cards", "eggs"]
STORIES = {
    "+": [
        "{name} has {a} {things} and gets {b} more. How many are there now?",
        "One shop sold {a} {things} and another sold {b}. How many did they sell together?",
    ],
    "-": [
        "{name} has {a} {things} and gives away {b}. How many are left?",
        "A shop had {a} {things} and lost {b} of them. How many remain?",
    ],
    "*": [
        "{name} has {a} boxes with {b} {things} in each box. How many are there in all?",
        "A shop sells {a} {things} every day for {b} days. How many does it sell?",
    ],
    "/": [
        "{name} shares {a} {things} equally among {b} friends. How many does each get?",
        "A shop splits {a} {things} into {b} equal piles. How many are in one pile?",
    ],
}
SUMS = {
    "+": ["What is {a} plus {b}?", "Take the numbers {a} and {b}. What is their sum?"],
    "-": ["What is {a} minus {b}?", "Take the numbers {a} and {b}. What is their difference?"],
    "*": ["What is {a} times {b}?", "Take the numbers {a} and {b}. What is their product?"],
    "/": ["What is {a} divided by {b}?", "Take the numbers {a} and {b}. What is their quotient?"],
}


def operands(rng, op):
    b = rng.randint(3, 19)
    return (b * rng.randint(3, 20) if op == "/" else rng.randint(20, 99)), b


def problems(count):
    rng, found = random.Random(0), {}
    while len(found) < count:
        op = list(OPERATORS)[len(found) % 4]
        a, b = operands(rng, op)
        question = rng.choice(STORIES[op]).format(name=rng.choice(NAMES), things=rng.choice(THINGS), a=a, b=b)
        found[question] = int(OPERATORS[op](a, b))
    return [{"question": question, "answer": answer} for question, answer in found.items()]


def demonstrations(count):
    """Every operator is in them, and no story: choosing the operator is left to reinforcement learning."""
    rng, schema = random.Random(1), FunctionTool(calculate, calculate.__doc__).schema
    for place in range(count):
        op = list(OPERATORS)[place % 4]
        a, b = operands(rng, op)
        call = {"type": "function", "function": {"name": "calculate", "arguments": {"a": a, "op": op, "b": b}}}
        messages = [
            {"role": "system", "content": "Solve the problem with the calculator."},
            {"role": "user", "content": rng.choice(SUMS[op]).format(a=a, b=b)},
            {"role": "assistant", "tool_calls": [call]},
        ]
        yield {"messages": messages, "tools": [{"type": "function", "function": schema}]}


if __name__ == "__main__":
    tasks, shown = problems(520), demonstrations(int(sys.argv[1]) if sys.argv[1:] else 32)
    for name, rows in (("held_out", tasks[:200]), ("train", tasks[200:]), ("demonstrations", shown)):
        Path(__file__).with_name(f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
