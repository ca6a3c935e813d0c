"""The agent of the benchmarks `replies` and `tools`: chat_agent.py REQUEST MOST_CALLS. With one call it has no tool."""

import json
import sys
import zlib

from openai import OpenAI

SKIES = ["clear", "cloudy", "rain", "snow", "fog", "windy"]
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Reports the weather.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "Its name."}},
            "required": ["city"],
        },
    },
}
"""What TRL makes of the function below."""


def weather(city: str):
    """Reports the weather.

    Args:
        city: Its name.
    """
    number = zlib.crc32(str(city).encode())
    return f"{city} has {number % 35} degrees, {SKIES[number % len(SKIES)]}, and {number % 97} percent humidity."


def result_of(call):
    try:
        return weather(**json.loads(call.function.arguments))
    except (TypeError, ValueError) as error:
        return str({"error": str(error)})


def converse(request, most_calls):
    """The messages that follow the request."""
    client, messages = OpenAI(), [{"role": "user", "content": request}]
    tools = {"tools": [TOOL]} if most_calls > 1 else {}
    for calls_left in reversed(range(most_calls)):
        reply = client.chat.completions.create(model="gpt-4o-mini", messages=messages, **tools).choices[0].message
        messages.append(reply.model_dump(exclude_none=True))
        if not (reply.tool_calls and calls_left):
            break
        messages += [{"role": "tool", "tool_call_id": call.id, "content": result_of(call)} for call in reply.tool_calls]
    return messages[1:]


def text_of(messages):
    return " ".join(word for message in messages for word in (message.get("content") or "").split())


if __name__ == "__main__":
    print(text_of(converse(sys.argv[1], int(sys.argv[2]))))
