"""Works through a word problem in one reply, and prints it. It knows nothing of lightning-rl."""

import sys

from openai import OpenAI

INSTRUCTION = "Work it out step by step. End with a line that has #### and then the number."


def solve(question: str) -> str:
    messages = [{"role": "user", "content": f"{question}\n\n{INSTRUCTION}"}]
    return OpenAI().chat.completions.create(model="gpt-4o-mini", messages=messages).choices[0].message.content or ""


if __name__ == "__main__":
    print(solve(sys.argv[1]))
