"""Encodes text that the policy did not sample, so that it can be imitated."""

import os
import re
from collections.abc import Callable
from typing import Any

import jinja2

from lightning_rl.errors import InputError
from lightning_rl.ids import Ids
from lightning_rl.records import Json, Sample
from lightning_rl.text import parse_json

_Render = Callable[..., str]
_OPEN_THOUGHT, _EMPTY_THOUGHT = re.compile(r"<think>\s*\Z"), re.compile(r"<think>\s*</think>\s*\Z")
_THOUGHT = re.compile(r"\s*(?:<think>\n?)?(.*?</think>\s*)", re.S)
_STAND_IN = "\ue000"


def encoded(tokenizer: Any, template: str, example: Json, **variables: Any) -> Sample:
    """The ids of the prompt as an engine renders it, and of the reply up to the token that ends it."""
    tools, [reply] = parse_json(example["tools"]) or None, example["completion"]
    thought, _ = _thought_and_rest(reply)
    # A template that is told not to reason closes the thought in its prompt, and leaves no room for the example's.
    variables |= example.get("chat_template_kwargs", {}) | ({"enable_thinking": True} if thought else {})

    def render(messages: list[Json], **options: Any) -> str:
        try:
            return tokenizer.apply_chat_template(
                messages, tools, chat_template=template, tokenize=False, **variables | options
            )
        except (jinja2.TemplateError, ValueError, TypeError) as error:
            raise InputError(f"The model's chat template refuses an example: {error}") from None

    texts = (_continuation if example.get("prefilled") else _new_turn)(render, example["prompt"], reply)
    prompt_ids, reply_ids = (tokenizer.encode(text, add_special_tokens=False) for text in texts)
    if len(calls := reply.get("tool_calls") or []) > 1:
        with_one = [*example["prompt"], reply | {"tool_calls": calls[:1]}]
        if render(with_one) == render([*example["prompt"], reply]):
            raise InputError("The model's chat template writes one tool call in a turn. Give each a turn of its own.")
    ending = tokenizer.encode(_missing_ending(render, "tool" if calls else "user"), add_special_tokens=False)
    return Sample(prompt_ids=Ids.of(prompt_ids), response_ids=reply_ids + ending[:1])


def _missing_ending(render: _Render, next_role: str) -> str:
    """Some templates close no turn. Their models stop at the token that opens the next one."""
    exchange = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": _STAND_IN}]
    if render(exchange).rpartition(_STAND_IN)[2].strip():
        return ""
    return render([*exchange, {"role": next_role, "content": "Hi"}]).rpartition(_STAND_IN)[2].strip()


def _continuation(render: _Render, messages: list[Json], reply: Json) -> tuple[str, str]:
    prompt = render(messages, continue_final_message=True)
    whole = render([*messages[:-1], reply | {"content": messages[-1]["content"] + reply["content"]}])
    return prompt, _after(prompt, whole).rstrip()


def _new_turn(render: _Render, messages: list[Json], reply: Json) -> tuple[str, str]:
    prompt, whole = render(messages, add_generation_prompt=True), render([*messages, reply])
    thought, rest = _thought_and_rest(reply)
    opened, written = _OPEN_THOUGHT.search(prompt), whole[len(prompt) :]
    if whole.startswith(prompt) and thought.partition("</think>")[0].strip() in written:
        return prompt, written.rstrip()
    # The template writes a finished turn differently from one in progress, as a rule without its reasoning.
    before = render([*messages, {"role": "assistant", "content": _STAND_IN}]).rpartition(_STAND_IN)[0]
    written = _after(_EMPTY_THOUGHT.sub("", before), render([*messages, rest]))
    written = re.sub(r"\A<think>\s*</think>\s*", "", written).rstrip()
    if opened:
        return prompt, (thought or "\n</think>\n\n") + written
    return prompt, (f"<think>\n{thought}" if thought else "") + written


def _thought_and_rest(reply: Json) -> tuple[str, Json]:
    """Its reasoning, up to and with the closing tag, and the reply without it."""
    rest = {key: value for key, value in reply.items() if key not in ("reasoning", "reasoning_content", "thinking")}
    if reasoning := reply.get("reasoning_content"):
        return f"{reasoning.strip()}\n</think>\n\n", rest
    if (inline := _THOUGHT.match(reply["content"])) and inline[1].strip() != "</think>":
        return inline[1], rest | {"content": reply["content"][inline.end() :]}
    return "", reply


def _after(start: str, text: str) -> str:
    return text[len(os.path.commonprefix([start, text])) :]  # noqa: RUF071
