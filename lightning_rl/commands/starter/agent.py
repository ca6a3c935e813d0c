"""An ordinary agent, written for the hosted API. It knows nothing of lightning-rl."""

import sys

from openai import OpenAI

client = OpenAI()


def destination(message: str) -> str:
    reply = client.chat.completions.create(
        model="gpt-4o-mini",
        messages=[
            {
                "role": "system",
                "content": "You are a travel agent. Reply with only the city that the customer is going to.",
            },
            {"role": "user", "content": "I fly from Dublin to Vienna in May."},
            {"role": "assistant", "content": "Vienna"},
            {"role": "user", "content": message},
        ],
        max_tokens=8,
    )
    return (reply.choices[0].message.content or "").strip()


if __name__ == "__main__":
    print(destination(sys.argv[1]))
