"""OpenAI's chat completions, which is the chat form itself, less what the agent did not ask for."""

from lightning_rl.gateway.protocols import FindReply, Protocol, unservable
from lightning_rl.records import Json
from lightning_rl.system.wire import event, tool_call


def with_function_calls(message: Json) -> Json:
    """A call of a custom tool becomes that of a function, whose arguments are its input."""
    calls = [
        tool_call(call.get("id"), custom["name"], custom["input"]) if (custom := call.get("custom")) else call
        for call in message.get("tool_calls") or []
    ]
    return message | {"tool_calls": calls} if calls else message


class ChatCompletions(Protocol):
    """A request to /v1/chat/completions."""

    id_prefix = "chatcmpl-"

    def to_chat(self, find_reply: FindReply) -> Json:
        body = self.body
        hosted = ("web_search_options", "audio", "functions")
        self.unserved += [unservable(f"`{name}`") for name in hosted if body.get(name)]
        if custom := [tool for tool in body.get("tools") or [] if tool.get("type") == "custom"]:
            self.unserved.append(unservable("A tool of type 'custom'"))
            functions = [tool for tool in body["tools"] if tool not in custom]
            body = body | {"tools": functions, "messages": list(map(with_function_calls, body["messages"]))}
        if isinstance(choice := body.get("tool_choice"), dict) and choice.get("type") in ("custom", "allowed_tools"):
            self.unserved.append(unservable(f"A tool choice of type {choice['type']!r}"))
            body = body | {"tool_choice": None}
        return body

    def reply(self, completion: Json) -> Json:
        return self._asked_for(completion)

    def stream_chunk(self, chunk: Json) -> bytes:
        return event(self._asked_for(chunk))

    def stream_end(self, completion: Json) -> bytes:
        head = {name: completion[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        ends = [
            {"index": choice["index"], "delta": {}, "logprobs": None, "finish_reason": choice["finish_reason"]}
            for choice in completion["choices"]
        ]
        events = [event(head | {"choices": [end]}) for end in ends]
        if (self.body.get("stream_options") or {}).get("include_usage"):
            events.append(event(head | {"choices": [], "usage": completion["usage"]}))
        return b"".join(events) + b"data: [DONE]\n\n"

    def _asked_for(self, reply: Json) -> Json:
        hidden = () if self.body.get("return_token_ids") else ("token_ids", "prompt_token_ids")
        blank = {} if self.body.get("logprobs") else {"logprobs": None}

        def shown(part: Json) -> Json:
            return {key: value for key, value in part.items() if key not in hidden}

        return shown(reply) | {"choices": [shown(choice) | blank for choice in reply["choices"]]}
