"""Encodes text that the policy did not sample, so that it can be imitated."""

import os
from typing import Any

import jinja2

from lightning_rl.errors import InputError
from lightning_rl.ids import Ids
from lightning_rl.records import Json, Sample
from lightning_rl.text import parse_json


def encoded(tokenizer: Any, template: str, example: Json, **variables: Any) -> Sample:
    """The ids of the prompt as an engine renders it, and of the reply up to the token that ends it."""

    def text(messages: list[Json], **options: Any) -> str:
        tools = parse_json(example["tools"]) or None
        try:
            return tokenizer.apply_chat_template(messages, tools, chat_template=template, tokenize=False, **options)
        except jinja2.TemplateError as error:
            raise InputError(f"The model's chat template refuses an example: {error}") from None

    prompt = text(example["prompt"], add_generation_prompt=True, **variables)
    conversation = text(example["prompt"] + example["completion"], **variables)
    reply = conversation[len(os.path.commonprefix([prompt, conversation])) :].rstrip()  # noqa: RUF071
    prompt_ids, reply_ids = (tokenizer.encode(part, add_special_tokens=False) for part in (prompt, reply))
    return Sample(prompt_ids=Ids.of(prompt_ids), response_ids=reply_ids)
