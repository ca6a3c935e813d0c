"""An AutoGen agent that solves a word problem with a calculator. It prints what the calculator said."""

import ast
import asyncio
import operator
import sys

from autogen_agentchat.agents import AssistantAgent
from autogen_ext.models.openai import OpenAIChatCompletionClient

OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}


def value_of(node):
    match node:
        case ast.Constant(int() | float()):
            return node.value
        case ast.UnaryOp(ast.USub(), operand):
            return -value_of(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](value_of(left), value_of(right))
    raise ValueError


def calculate(expression: str) -> str:
    """Computes an expression with + - * / and brackets."""
    try:
        return f"{value_of(ast.parse(expression.strip(), mode='eval').body):.12g}"
    except (SyntaxError, ValueError, ArithmeticError):
        return "That cannot be computed."


if __name__ == "__main__":
    agent = AssistantAgent(
        "solver",
        model_client=OpenAIChatCompletionClient(model="gpt-4o-mini", max_tokens=64),
        tools=[calculate],
        system_message="Solve the problem with the calculator.",
    )
    print(" ".join(asyncio.run(agent.run(task=sys.argv[1])).messages[-1].to_text().split()))
