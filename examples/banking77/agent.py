"""Routes a bank customer's message to one of 77 intents, with the OpenAI SDK. It prints the intent."""

import json
import sys
from pathlib import Path

from openai import OpenAI

INTENTS = json.loads(Path(__file__).with_name("categories.json").read_text())
INSTRUCTIONS = f"Reply with the intent of the customer's message and nothing else. The intents: {' '.join(INTENTS)}"

if __name__ == "__main__":
    messages = [{"role": "system", "content": INSTRUCTIONS}, {"role": "user", "content": sys.argv[1]}]
    reply = OpenAI().chat.completions.create(model="gpt-4o-mini", messages=messages, max_tokens=24)
    print(" ".join(reply.choices[0].message.content.split()))
