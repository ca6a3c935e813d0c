"""What guidance changes about a call. The call's record always keeps the messages that the agent really sent."""

from itertools import takewhile

from msgspec.structs import replace

from lightning_rl.gateway.requests import why_unreadable
from lightning_rl.records import Call, Json
from lightning_rl.system.wire import INSTRUCTING_ROLES


def mark_as_guided(call: Call, chat: Json) -> None:
    """Its reply is no sample of the policy for its prompt. Notes what imitating it will need."""
    call.guided, call.skipped = True, why_unreadable(chat["messages"])
    call.sampling = call.sampling | {"chat_template_kwargs": chat["chat_template_kwargs"] or {}}


def given_choices(call: Call, reply: Json, chat: Json) -> list[Call]:
    """The reply as each of the choices that the request asks for."""
    return [replace(call, choice=place, response=reply, finish_reason="stop") for place in range(chat.get("n") or 1)]


def with_examples(messages: list[Json], examples: list[list[Json]]) -> list[Json]:
    """The example conversations become earlier turns, after the opening that they have in common with this one."""
    common = min(
        (
            len(list(takewhile(lambda pair: pair[0] == pair[1], zip(messages[:-1], each, strict=False))))
            for each in examples
        ),
        default=0,
    )
    instructions = len(list(takewhile(lambda message: message["role"] in INSTRUCTING_ROLES, messages)))
    turns = [message for each in examples for message in each[common:] if message["role"] not in INSTRUCTING_ROLES]
    place = max(common, instructions)
    return [*messages[:place], *turns, *messages[place:]]
