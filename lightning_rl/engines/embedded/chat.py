"""From a chat request to running sequences, and from their tokens to chunks in vLLM's form."""

import inspect
import random
import re
from collections.abc import Callable, Iterable
from typing import Any

import jinja2
from tokenizers.decoders import DecodeStream

from lightning_rl.engines.embedded.grammar import Grammars
from lightning_rl.engines.embedded.model import Adapter, CachedModel
from lightning_rl.engines.embedded.reasoning import REASONINGS, THINK
from lightning_rl.engines.embedded.replies import CallParser, Reply
from lightning_rl.engines.embedded.sampling import Draw, Options, Sampler
from lightning_rl.engines.embedded.scheduler import Sequence
from lightning_rl.engines.embedded.tool_calls import FORMATS
from lightning_rl.engines.modeling.vision import Placed
from lightning_rl.engines.template import parsers, renderable
from lightning_rl.images import Image
from lightning_rl.records import Json

_CALL_MARKUP = re.compile(r"tool.calls?|tool.sep|function|parameter|arg_(key|value)|\[(ARGS|CALL_ID)\]|\|\"\|", re.I)


class _Decoder:
    """The text of a reply, a token at a time."""

    def __init__(self, tokenizer: Any, context: list[int]) -> None:
        self._tokenizer, self._stream = tokenizer, DecodeStream(context, skip_special_tokens=False)

    def text_of(self, token: int) -> str:
        try:
            return self._stream.step(self._tokenizer, token) or ""
        except Exception:  # the library's own kind, when a stray byte spoils the bytes before it
            self._stream = DecodeStream([token], skip_special_tokens=False)
            return "\ufffd" + self._tokenizer.decode([token], skip_special_tokens=False)


class Chat:
    """The text side of the engine: it renders prompts, and reads what is sampled as an assistant's message."""

    def __init__(self, model: CachedModel, tokenizer: Any, template: str, max_context: int) -> None:
        self._tokenizer, self._template, self.max_context = tokenizer, template, max_context
        self._vocabulary, self._vision = model.config.vocab_size, model.vision
        ends = model.generation_config.eos_token_id
        self._end_tokens = {*(ends if isinstance(ends, list) else [ends]), tokenizer.eos_token_id} - {None}
        tool_parser, reasoning_parser = parsers(template)
        self._call_format, self._may_reason = FORMATS.get(tool_parser or ""), reasoning_parser is not None
        self._reasoning = REASONINGS.get(reasoning_parser or "", THINK)
        added = tokenizer.added_tokens_decoder
        marks = [id for id, token in added.items() if self._may_reason and self._reasoning.is_markup(token.content)]
        self._grammars = Grammars(tokenizer, self._vocabulary, sorted(self._end_tokens), tool_parser == "hermes", marks)
        # Special tokens are no part of a reply's text, but for those that mark its reasoning and its calls.
        special = {id: token.content for id, token in added.items() if token.special}
        self._unspoken = special.keys() - marks
        self._call_markup = {id for id, text in special.items() if _CALL_MARKUP.search(text)}

    def prompt_with_images(self, body: Json, images: list[Image]) -> tuple[list[int], list[Placed]]:
        """It may run the model's vision tower, so call it between steps. Raises ValueError."""
        if self._vision.refusal:
            raise ValueError(self._vision.refusal)
        ids, placed = self._vision.expanded(self.prompt(body), images)
        if len(ids) >= self.max_context:
            raise self._too_long(ids)
        return ids, placed

    def prompt(self, body: Json) -> list[int]:
        """Raises ValueError for a request that cannot be rendered, or that is too long."""
        # Only the template's variables: the method's own arguments would let a caller replace the template.
        own = inspect.signature(self._tokenizer.apply_chat_template).parameters
        variables = {name: value for name, value in (body.get("chat_template_kwargs") or {}).items() if name not in own}
        if effort := body.get("reasoning_effort"):  # as in vLLM
            variables = {"enable_thinking": effort != "none"} | variables | {"reasoning_effort": effort}
        try:
            text = self._tokenizer.apply_chat_template(
                [renderable(message) for message in body["messages"]],
                tools=body.get("tools") or None,
                chat_template=self._template,
                add_generation_prompt=body.get("add_generation_prompt") is not False,
                continue_final_message=bool(body.get("continue_final_message")),
                tokenize=False,
                **variables | ({"enable_thinking": False} if self._may_reason and _constrained(body) else {}),
            )
        except jinja2.TemplateError as error:
            raise ValueError(f"The chat template refuses these messages: {error}") from None
        # Encoding takes hundreds of bytes of memory per character, so a hopeless prompt is refused before it.
        ids = self._tokenizer.encode(text[: self.max_context * 64], add_special_tokens=False)
        if len(ids) >= self.max_context or len(text) > self.max_context * 64:
            raise self._too_long(ids)
        return ids

    def _too_long(self, ids: list[int]) -> ValueError:
        return ValueError(
            f"This model's maximum context length is {self.max_context} tokens. "
            f"However, your prompt contains at least {len(ids)} input tokens."
        )

    def sequences(
        self,
        body: Json,
        prompt: list[int],
        adapter: Adapter | None,
        emit: Callable[[Json | Exception], None],
        images: Iterable[Placed] = (),
    ) -> list[Sequence]:
        """One sequence per choice. Each emits a streamed choice per token, or only at its end if not streamed."""
        options = Options.model_validate({key: value for key, value in body.items() if value is not None})
        if options.n > 1 and not options.temperature:
            raise ValueError("n must be 1 when using greedy sampling.")
        if not all(0 <= token < self._vocabulary and abs(bias) <= 100 for token, bias in options.logit_bias.items()):
            raise ValueError("logit_bias needs token ids inside the vocabulary, and values from -100 to 100.")
        options.temperature = options.temperature and max(options.temperature, 0.01)
        sequences = []
        for index in range(options.n):
            rng = random.Random(None if options.seed is None else f"{options.seed}/{index}")
            sampler = Sampler(rng, options, self._grammars.constraint(body))
            on_token = self._listener(index, body, options, prompt, emit)
            sequences.append(Sequence(list(prompt), adapter, sampler, on_token, on_error=emit, images=list(images)))
        return sequences

    def _listener(
        self, index: int, body: Json, options: Options, prompt: list[int], emit: Callable[[Json], None]
    ) -> Callable[[Draw], bool]:
        """Takes each token of one choice, emits what there is to send, and returns whether to go on."""
        room = self.max_context - len(prompt)
        limit = min(options.max_completion_tokens or options.max_tokens or room, room)
        stops = [stop for stop in ([options.stop] if isinstance(options.stop, str) else options.stop) if stop]
        prompts_end = self._tokenizer.decode(prompt[-16:]).rstrip()
        is_opened = prompts_end.endswith(self._reasoning.opening.rstrip())
        thinking = is_opened and not _constrained(body) if self._may_reason else None
        draws: list[Draw] = []
        parse_calls = self._call_parser(body, prompt, draws)
        opening, most_calls = self._call_format.opening if self._call_format else "", _most_calls(body)
        reply = Reply(stops, parse_calls, opening, thinking, self._reasoning, most_calls)
        unspoken = self._unspoken - self._call_markup if parse_calls else self._unspoken
        # It starts from the prompt's end, or SentencePiece would drop the space that a continuation begins with.
        context = prompt[-4:] if body.get("continue_final_message") else []
        decoder, sent = _Decoder(self._tokenizer.backend_tokenizer, context), 0

        def on_token(drawn: Draw) -> bool:
            nonlocal sent
            draws.append(drawn)
            stop_token = drawn.token if drawn.token in options.stop_token_ids else None
            ended = stop_token is not None or (drawn.token in self._end_tokens and not options.ignore_eos)
            if not ended and drawn.token not in unspoken:
                reply.add(decoder.text_of(drawn.token))
            finish = "stop" if ended or reply.stopped_by else "length" if len(draws) == limit else None
            if finish or body.get("stream"):
                delta, unsent, sent = reply.delta(final=bool(finish)), draws[sent:], len(draws)
                choice = {
                    "index": index,
                    "delta": delta,
                    "logprobs": {"content": list(map(self._logprob_entry, unsent))} if body.get("logprobs") else None,
                    "finish_reason": "tool_calls" if "tool_calls" in delta else finish,
                    "stop_reason": reply.stopped_by or stop_token,
                    "token_ids": [each.token for each in unsent] if body.get("return_token_ids") else None,
                }
                emit(choice)
            return not finish

        return on_token

    def _logprob_entry(self, drawn: Draw) -> Json:
        def described(token: int, logprob: float) -> Json:
            text = self._tokenizer.backend_tokenizer.decode([token], skip_special_tokens=False)
            return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

        alternatives = [described(*pair) for pair in drawn.alternatives]
        return described(drawn.token, drawn.logprob) | {"top_logprobs": alternatives}

    def _call_parser(self, body: Json, prompt: list[int], draws: list[Draw]) -> CallParser | None:
        if not body.get("tools") or body.get("tool_choice") == "none":
            return None
        if form := self._call_format:
            return lambda text: form.parse(text, body["tools"])
        # Other families' formats are TRL's to know. Without a common opening, their text comes only at the end.
        from trl.chat_template_utils import add_response_schema, parse_response

        if not getattr(self._tokenizer, "response_template", None):
            try:
                add_response_schema(self._tokenizer)
            except ValueError:
                raise ValueError(
                    "The embedded engine cannot read this model's tool calls. Use --engine vllm."
                ) from None

        def parse(text: str) -> tuple[str, list[Json]]:
            message = parse_response(self._tokenizer, [drawn.token for drawn in draws], prompt, body["tools"])
            calls = [call["function"] for call in message.get("tool_calls") or []]
            return (message["content"], calls) if calls else (text, [])

        return parse


def _most_calls(body: Json) -> int | None:
    """As in vLLM, calls after the first are dropped where the request allows only one."""
    return 1 if body.get("parallel_tool_calls") is False else None


def _constrained(body: Json) -> bool:
    """Whether a grammar holds from the first token, which leaves no room to reason."""
    answer_form = (body.get("response_format") or {}).get("type", "text") != "text" or body.get("structured_outputs")
    return bool(answer_form) or body.get("tool_choice") not in (None, "auto", "none")
