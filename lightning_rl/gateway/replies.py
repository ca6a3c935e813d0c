"""Cleans what an engine or a provider answered, and makes the records of it."""

import math
import secrets
from typing import Annotated, Any

import msgspec

from lightning_rl.gateway.cached_input import cached_input
from lightning_rl.gateway.errors import outage
from lightning_rl.gateway.requests import unquoted
from lightning_rl.records import Call, Json, Skip
from lightning_rl.system.wire import new_call_id, token_usage, tool_call

_Ids = list[Annotated[int, msgspec.Meta(ge=-(2**31), lt=2**31)]]
_MESSAGE_FIELDS = ("role", "content", "reasoning", "refusal", "tool_calls")


class Cleaner:
    """Gives one reply, whole or in chunks, the form that every client can read."""

    def __init__(self, call: Call) -> None:
        self._head = {"id": call.response_id, "created": int(call.started), "model": call.model}
        self._begun: set[tuple[int, int | None]] = set()  # (choice, tool call), with None for the message itself
        self._passes_arguments: dict[tuple[int, int], bool] = {}  # False if they are held back until they are whole

    def completion(self, raw: Json) -> Json:
        choices = [self._choice(choice, place) for place, choice in enumerate(raw["choices"])]
        if not choices:
            raise outage("The engine's reply has no choices.")
        counted = raw.get("usage") or {}
        prompt = int(counted.get("prompt_tokens") or len(raw.get("prompt_token_ids") or []))
        sampled = int(counted.get("completion_tokens") or sum(len(choice["token_ids"] or []) for choice in choices))
        if not (0 <= prompt < 2**31 and 0 <= sampled < 2**31):
            raise ValueError("its token counts are impossible")
        usage, ids = token_usage(prompt, sampled), _ids(raw.get("prompt_token_ids")) or None
        usage |= cached_input(counted.get("prompt_tokens_details"), prompt)
        return self._head | {"object": "chat.completion", "choices": choices, "usage": usage, "prompt_token_ids": ids}

    def _choice(self, raw: Json, place: int) -> Json:
        finish = raw.get("finish_reason")
        if finish in (None, "abort", "error"):
            raise outage("The engine broke off its reply. Send the request again.")
        message = _known_fields(raw["message"])
        calls = message.get("tool_calls")
        message |= {"role": "assistant", "content": message.get("content") or (None if calls else "")}
        if calls:
            message["tool_calls"] = list(map(_completed_call, calls))
        if finish not in ("length", "content_filter"):
            finish = "tool_calls" if calls else "stop"
        return {"index": place, "message": message, "finish_reason": finish} | {
            name: raw.get(name) for name in ("logprobs", "stop_reason", "token_ids")
        }

    def chunk(self, raw: Json) -> Json:
        """The chunk without finish reasons. Tool calls get their ids in `raw` too, so the whole reply agrees."""
        choices = []
        for choice in raw.get("choices") or []:
            if "message" in choice and "delta" not in choice:
                raise ValueError("it is not a stream")
            index, delta = _index(choice), _known_fields(choice.get("delta") or {})
            if self._is_first(index, None) or "role" in delta:
                delta = {"content": ""} | delta | {"role": "assistant"}
            calls = delta.get("tool_calls", [])
            for call in calls:
                call["index"] = _index(call)
                call["function"] = {
                    key: value for key, value in (call.get("function") or {}).items() if value is not None
                }
                if self._is_first(index, call["index"]):
                    call.update(id=call.get("id") or new_call_id(), type="function")
                    call["function"].setdefault("arguments", "")
                elif "type" in call:
                    call["type"] = "function"
            delta |= {"tool_calls": [self._without_held_arguments(index, call) for call in calls]} if calls else {}
            extras = {name: choice.get(name) for name in ("logprobs", "token_ids")}
            choices.append({"index": index, "delta": delta, "finish_reason": None} | extras)
        ids = _ids(raw.get("prompt_token_ids")) or None
        return self._head | {"object": "chat.completion.chunk", "choices": choices, "prompt_token_ids": ids}

    def _without_held_arguments(self, choice: int, call: Json) -> Json:
        """Arguments that open with a quote may be an object inside a string, which only their end can tell."""
        key, text = (choice, call["index"]), call["function"].get("arguments", "")
        if text.strip():
            self._passes_arguments.setdefault(key, not text.lstrip().startswith('"'))
        held = not self._passes_arguments.get(key, True)
        return call | {"function": call["function"] | {"arguments": ""}} if held else call

    def unsent_arguments(self, assembled: Json) -> Json:
        """The chunk with the arguments that were held back, and with `{}` for each streamed call that got none."""
        choices = []
        for choice in assembled["choices"]:
            owner, unsent = choice["index"], []
            indexes = sorted(call for each, call in self._begun if each == owner and call is not None)
            for index, call in zip(indexes, choice["message"].get("tool_calls", []), strict=True):
                if not self._passes_arguments.get((owner, index)):
                    self._passes_arguments[owner, index] = True
                    unsent.append({"index": index, "function": {"arguments": _arguments(call["function"])}})
            choices += [{"index": owner, "delta": {"tool_calls": unsent}}] if unsent else []
        return self.chunk({"choices": choices})

    def _is_first(self, choice: int, call: int | None) -> bool:
        first = (choice, call) not in self._begun
        self._begun.add((choice, call))
        return first


def _known_fields(message: Json) -> Json:
    """Those that are not empty. Raises TypeError for a text that is not a string."""
    message = message | {"reasoning": message.get("reasoning") or message.get("reasoning_content")}
    kept = {name: message[name] for name in _MESSAGE_FIELDS if message.get(name)}
    texts = [value for name, value in kept.items() if name != "tool_calls"]
    for call in kept.get("tool_calls", []):
        texts += [call.get("id"), *map((call.get("function") or {}).get, ("name", "arguments"))]
    if not all(isinstance(text, str | None) for text in texts):
        raise TypeError("a message's text is not a string")
    return kept


def _index(part: Json) -> int:
    if type(index := part.get("index") or 0) is not int:
        raise TypeError("an index is not a whole number")
    return index


def _completed_call(call: Json) -> Json:
    function = call["function"]
    return tool_call(call.get("id") or new_call_id(), function.get("name") or "", _arguments(function))


def _arguments(function: Json) -> str:
    text = function.get("arguments") or ""
    return unquoted(text) if text.strip() else "{}"


def transitions(call: Call, completion: Json) -> list[Call]:
    """One record per choice, each either exact or skipped for a reason."""
    usage, choices = completion["usage"], completion["choices"]
    prompt_ids = completion["prompt_token_ids"] or []
    sampled = [_ids(choice["token_ids"]) for choice in choices]
    complete = len(prompt_ids) == usage["prompt_tokens"] and sum(map(len, sampled)) == usage["completion_tokens"]
    calls = []
    for choice, ids in zip(choices, sampled, strict=True):
        logprobs = _logprobs(choice["logprobs"])
        flaw = None
        if not prompt_ids or not ids:
            flaw = Skip.NO_TOKEN_IDS
        elif not complete:
            flaw = Skip.INCOMPLETE_IDS
        elif len(logprobs) != len(ids):
            flaw = Skip.BAD_LOGPROBS
        output_tokens = len(ids) if complete else usage["completion_tokens"] * (choice["index"] == 0)
        if call.guided:  # only ids that the policy sampled mean anything to the learner, and its prompt had a hint
            ids, logprobs, flaw = ids if call.policy_version is not None and not flaw else [], [], None
        first = choice["index"] == 0  # a request's tokens and cost are counted once
        calls.append(
            msgspec.structs.replace(
                call,
                choice=choice["index"],
                span_id=call.span_id if first else secrets.token_hex(8),
                response=choice["message"],
                finish_reason=choice["finish_reason"],
                prompt_ids=[] if call.guided else prompt_ids,
                response_ids=ids,
                logprobs=logprobs,
                input_tokens=usage["prompt_tokens"] * first,
                output_tokens=output_tokens,
                cost=call.cost if first else None,
                skipped=call.skipped or flaw,
            )
        )
    return calls


def _ids(value: Any) -> list[int]:
    try:
        return msgspec.convert(value, _Ids)
    except msgspec.ValidationError:
        return []


def _logprobs(value: Any) -> list[float]:
    """Empty unless every one is a usable number. vLLM writes minus infinity as -9999."""
    try:
        values = [entry["logprob"] for entry in value["content"]]
        return values if math.isfinite(sum(values)) and min(values) > -9999 and max(values) < 1e-3 else []
    except (TypeError, KeyError, ValueError):
        return []
