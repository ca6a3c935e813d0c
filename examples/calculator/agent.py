"""An AutoGen agent that solves a word problem with one call of a calculator. It prints what the calculator said."""

import asyncio
import operator
import sys

from autogen_agentchat.agents import AssistantAgent
from autogen_ext.models.openai import OpenAIChatCompletionClient

OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}


def calculate(a: int, op: str, b: int) -> float:
    """Computes a op b, where op is + - * or /."""
    return OPERATORS[op](a, b)


def make_agent():
    return AssistantAgent(
        "solver",
        model_client=OpenAIChatCompletionClient(model="gpt-4o-mini", max_tokens=48),
        tools=[calculate],
        system_message="Solve the problem with the calculator.",
    )


if __name__ == "__main__":
    print(asyncio.run(make_agent().run(task=sys.argv[1])).messages[-1].to_text())
