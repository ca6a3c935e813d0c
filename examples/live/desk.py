"""A help desk's service: it sends each customer's message to a team. It knows nothing of lightning-rl."""

from openai import OpenAI

client = OpenAI(max_retries=0)
PROMPT = [
    {"role": "system", "content": "Send each message to one team: billing, shipping, account or repairs."},
    {"role": "user", "content": "Why was I charged twice?"},
    {"role": "assistant", "content": "billing"},
    {"role": "user", "content": "I cannot log in."},
    {"role": "assistant", "content": "account"},
    {"role": "user", "content": "The lamp is broken."},
    {"role": "assistant", "content": "repairs"},
    {"role": "user", "content": "Where is my parcel?"},
    {"role": "assistant", "content": "shipping"},
]


def handle(message: str) -> tuple[str, str]:
    """The team, and the id of the reply that chose it."""
    messages = [*PROMPT, {"role": "user", "content": message}]
    reply = client.chat.completions.create(model="gpt-4o-mini", messages=messages, temperature=0, max_tokens=4)
    return (reply.choices[0].message.content or "").strip(), reply.id


def team(message: str) -> str:
    return handle(message)[0]
