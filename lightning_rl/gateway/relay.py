"""The path of one model call: attribute it, send it on, store it, and only then let the agent have its end."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager, suppress

import msgspec
import orjson
from aiohttp import web

from lightning_rl.config import GatewaySettings
from lightning_rl.gateway import attribution, coding_agents, requests
from lightning_rl.gateway.activity import Activity
from lightning_rl.gateway.additions import Embed, EpisodeAdditions, Insertion, Retriever
from lightning_rl.gateway.answers import Answer, Answers, Asked
from lightning_rl.gateway.engines import Engines
from lightning_rl.gateway.errors import ApiError, HungUp, outage, store_failure
from lightning_rl.gateway.metrics import Metrics
from lightning_rl.gateway.passage import Passage, can_pass
from lightning_rl.gateway.protocols import Protocol, unservable
from lightning_rl.gateway.providers import Providers
from lightning_rl.gateway.replies import Cleaner, transitions
from lightning_rl.gateway.tracing.exporter import Exporter
from lightning_rl.gateway.tracing.spans import call_span
from lightning_rl.records import Call, Episode, Fault, Json, Phase, Serving, Skip, Status
from lightning_rl.store import Store, StoreError, live
from lightning_rl.store.redaction import Redactor
from lightning_rl.store.writer import Writer
from lightning_rl.system.logs import log
from lightning_rl.system.web_server import json_response
from lightning_rl.system.wire import Assembler
from lightning_rl.text import message_text

MAX_PROMPTS = 1000
MAX_WRITTEN_TOKENS = 8192
"""Of a reply that writes instructions, with any reasoning."""


@contextmanager
def _reading_a_reply() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise outage(f"The engine's reply is malformed: {type(error).__name__}: {error}") from None


class Stream:
    """The reply to a streamed request. It begins with its first content, so that an early failure is a plain error."""

    def __init__(self, request: web.Request, protocol: Protocol, headers: dict[str, str]) -> None:
        self._request, self._protocol = request, protocol
        self.response = web.StreamResponse(
            headers=headers | {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
        )
        self._held = b""

    async def chunk(self, chunk: Json) -> None:
        if chunk["choices"]:
            self._held += self._protocol.stream_chunk(chunk)
        if any(value for choice in chunk["choices"] for name, value in choice["delta"].items() if name != "role"):
            await self.write(b"")

    async def write(self, data: bytes, is_last: bool = False) -> None:
        data, self._held = self._held + data, b""
        try:
            await self.response.prepare(self._request)
            await (self.response.write_eof(data) if is_last else self.response.write(data))
        except ConnectionError:
            raise HungUp from None


class Relay:
    """Takes agents' calls to an engine, a hosted provider or a recorded reply, and records each."""

    def __init__(
        self,
        settings: GatewaySettings,
        store: Store,
        writer: Writer,
        exporter: Exporter,
        engine_key: str | None,
        retriever: Callable[[GatewaySettings, Store, Embed], Retriever],
    ) -> None:
        self._settings, self._store, self._writer, self._exporter = settings, store, writer, exporter
        self.engines = Engines(engine_key, settings.engine_timeout)
        self.providers = Providers(settings)
        self.activity = Activity()
        self.additions = EpisodeAdditions(retriever(settings, store, self.embed), store)
        self._answers = Answers(settings, store, self.engines, self.providers, self.activity)
        self.redact = Redactor(settings)
        self.metrics = Metrics(store, self.engines)
        self.calls_by_version: Counter[int | None] = Counter()  # of those under way
        self._run_id = store.state.run_id
        self._agents: dict[str, str | None] = store.state.agents_by_prompt

    def read(self, protocol: Protocol, own: Episode | None) -> Json:
        """The request in chat form. `own` is the episode that the caller's key is confined to."""

        def earlier(response_id: str) -> Call | None:
            call = self._store.call(response_id)
            return call if call and call.response and (own is None or call.episode_id == own.id) else None

        try:
            chat = protocol.to_chat(earlier)
        except KeyError as error:
            raise ApiError(400, f"The request is not valid: a part of it lacks the field {error}.") from None
        except (TypeError, AttributeError) as error:
            raise ApiError(400, f"The request is not valid: a field has the wrong type ({error}).") from None
        if protocol.left_out and not chat["tools"]:  # the request is about that tool, and the policy would make it up
            protocol.unserved.append(unservable(f"A request whose only tool is {protocol.left_out[0]!r:.100}"))
        if protocol.unserved and not self._settings.route:
            raise protocol.unserved[0]
        requests.check(chat)
        return requests.prepared(chat, self._settings)

    async def count_tokens(self, request: web.Request, protocol: Protocol, own: Episode | None) -> web.Response:
        """The engine's count of the prompt. Where none can be had, an estimate that errs high and says what it is."""
        chat, serving = self.read(protocol, own), self._store.state.serving
        if protocol.unserved and "*" not in self._settings.route:
            raise protocol.unserved[0]
        body = requests.for_counting(chat, serving.base)
        episode = own or self.live_episode("")
        if not self.providers.route(await self._agent(request, chat, episode), chat.get("model") or ""):
            parts = self.engines.send("/tokenize", body, episode, serving)
            with suppress(ApiError):
                if counts := [part["count"] async for part in parts if isinstance(part.get("count"), int)]:
                    return json_response({"input_tokens": counts[0]})
        return json_response({"input_tokens": len(orjson.dumps(body)) // 3}, headers={"x-lightning-estimate": "true"})

    async def handle(self, request: web.Request, protocol: Protocol, own: Episode | None) -> web.StreamResponse:
        try:
            chat = self.read(protocol, own)
        except ApiError as error:
            await self._record_refusal(request, protocol, own, error)
            raise
        serving = await self._serving()
        episode = own or self._episode(request, protocol, chat, serving)
        headers = request["reply_headers"] = {"x-lightning-episode": episode.id}
        await self._check_length(episode)
        call = Call(
            episode_id=episode.id,
            response_id=protocol.id_prefix + secrets.token_hex(16),
            messages=chat["messages"],
            tools=chat.get("tools") or None,
            agent=await self._agent(request, chat, episode),
            model=chat.get("model") or serving.base,
            sampling={"tools_left_out": protocol.left_out} if protocol.left_out else {},
        )
        call.skipped = self._why_not_the_policys(request, chat, call.agent)
        passage = self._passage(request, protocol, call)
        if protocol.unserved and not passage:
            await self._record_refusal(request, protocol, own, protocol.unserved[0])
            raise protocol.unserved[0]
        stream = Stream(request, protocol, headers) if chat.get("stream") else None

        def wire() -> Passage | Protocol:
            return passage if passage and passage.has_answered else protocol

        with self.activity.call(episode) as turn:
            try:
                insertion = await self._insertion(call, episode, turn, serving)
                if self._settings.improves_prompt:  # a hold may have begun while its examples were being found
                    serving = await self._serving()
                asked = Asked(call, chat, episode, turn, serving, insertion)
                completion = await self._completion(asked, stream, passage)
            except ApiError as error:
                if stream is None or not stream.response.prepared:
                    raise
                await stream.write(wire().stream_error(error))
                return stream.response
        if stream is None:
            return json_response(wire().reply(completion), headers=headers)
        await stream.write(wire().stream_end(completion), is_last=True)
        return stream.response

    def _passage(self, request: web.Request, protocol: Protocol, call: Call) -> Passage | None:
        target = self.providers.route(call.agent, call.model)
        passes = target and can_pass(protocol, target, self.providers)
        return Passage(protocol, request.headers, target, self.providers) if target and passes else None

    async def _insertion(self, call: Call, episode: Episode, turn: int, serving: Serving) -> Insertion:
        if call.skipped or (episode.guidance and turn < len(episode.guidance.replies)):  # no model will read that one
            return Insertion()
        try:
            return await self.additions.add_to(call, episode, serving)
        except ApiError as error:  # from the model that embeds
            await self._record(episode, [msgspec.structs.replace(call, skipped=error.skip, error=error.message)])
            raise

    async def _record_refusal(
        self, request: web.Request, protocol: Protocol, own: Episode | None, error: ApiError
    ) -> None:
        """Agents often work around a refusal without a word. Under `serve`, a malformed request is not kept."""
        if own is None and error.code != "unsupported":
            return
        name = attribution.named_episode(request) or attribution.session(request) or secrets.token_hex(8)
        unknown_task = [{"refused in": name}]  # so that it shares a group with no other episode
        episode = own or self.episode(name) or self._new_episode(request, name, unknown_task, self._store.state.serving)
        if own or episode.phase == Phase.LIVE:
            unread = [
                {"role": "user", "content": f"[A request to {request.path.rpartition('/v1')[2]} that was refused]"}
            ]
            call = Call(episode_id=episode.id, response_id=protocol.id_prefix + secrets.token_hex(16), messages=unread)
            call.skipped, call.error = Skip.REFUSED, error.message
            await self._record(episode, [call])

    def _why_not_the_policys(self, request: web.Request, chat: Json, agent: str | None) -> Skip | None:
        if agent in self._settings.ignore_agents:
            return Skip.IGNORED
        if self._settings.role(agent) is None:
            return Skip.FROZEN
        is_side_call = coding_agents.caller(request.headers, chat)[1] and agent not in self._settings.train_agents
        return Skip.SIDE_CALL if is_side_call else None

    async def _serving(self) -> Serving:
        while (serving := self._store.state.serving).hold:
            await asyncio.sleep(0.05)
        return serving

    def episode(self, episode_id: str) -> Episode | None:
        return self._store.episode(episode_id) or self.activity.episode(episode_id)

    def live_episode(self, episode_id: str) -> Episode:
        return attribution.live_episode(self._run_id, episode_id)

    def _episode(self, request: web.Request, protocol: Protocol, chat: Json, serving: Serving) -> Episode:
        named, scope = attribution.named_episode(request) or attribution.session(request), attribution.scope(request)
        episode_id = (
            named
            or (protocol.continues.episode_id if protocol.continues else None)
            or attribution.continued_episode(self._store, chat["messages"][: -1 if requests.prefill(chat) else None])
            or secrets.token_hex(8)
        )
        known = self.episode(episode_id)
        if known and not named and (known.phase == Phase.IMPORTED or known.scope != scope):
            episode_id, known = secrets.token_hex(8), None
        if known and known.phase == Phase.LIVE and scope != known.scope:
            raise ApiError(400, f"The episode {episode_id} began with another x-lightning-scope. Send the same.")
        if known and known.phase != Phase.LIVE and known.status != Status.RUNNING:
            raise ApiError(400, f"The episode {episode_id} has ended.")
        return known or self._new_episode(request, episode_id, chat["messages"], serving)

    def _new_episode(self, request: web.Request, episode_id: str, messages: list[Json], serving: Serving) -> Episode:
        on_trial = serving.candidate is not None and requests.lottery(episode_id, "trial") < self._settings.gate.share
        version = serving.candidate if on_trial else serving.version
        return attribution.with_first_call(self.live_episode(episode_id), request, messages, version or 0)

    async def _agent(self, request: web.Request, chat: Json, episode: Episode) -> str | None:
        """No adapter names the agents that call `serve`, so training notes whose each system prompt is."""
        stated, by_prompt = attribution.stated_agent(request), attribution.agent_in_prompt(chat["messages"])
        key, settings = by_prompt or "", self._settings
        if by_prompt not in (*settings.train_agents, *settings.ignore_agents, *settings.route):
            stated = stated or coding_agents.caller(request.headers, chat)[0]
        if episode.phase == Phase.LIVE:
            return stated or self._agents.get(key) or by_prompt
        name = stated or by_prompt
        known = self._agents.get(key, name)
        owner = name if known == name else None  # a prompt that two agents share tells nothing
        if (
            (settings.train_agents or settings.ignore_agents or settings.improves_prompt)
            and self._agents.get(key, "") != owner
            and len(self._agents) < MAX_PROMPTS
        ):

            def note(store: Store) -> None:
                noted = store.state.agents_by_prompt  # with what other gateways have seen
                self._agents = noted | {key: owner if noted.get(key, owner) == owner else None}
                store.state.agents_by_prompt = self._agents

            await self._writer.write(note)
        return name

    async def _check_length(self, episode: Episode) -> None:
        limit = episode.call_limit or self._settings.max_calls
        if limit and episode.turns + self.activity.calls(episode.id) >= limit:
            await self._writer.write(lambda store: store.update_episode(episode.id, fault=Fault.TOO_MANY_CALLS))
            raise ApiError(
                400, f"The episode has made its {limit} calls. --max-calls raises the limit.", "too_many_calls"
            )

    async def _completion(self, asked: Asked, stream: Stream | None, passage: Passage | None) -> Json:
        """Once it is stored. A call that fails, or that the agent abandons, is stored as skipped."""
        call, episode, notes = asked.call, asked.episode, asked.call.sampling
        answer = self._answers.choose(asked)
        call.sampling = call.sampling | notes | requests.prefill(asked.chat)
        calls: list[Call] = []
        self.calls_by_version[call.policy_version] += 1
        try:
            try:
                async with aclosing(answer.parts):
                    passed = await self._pass(passage, asked, answer, stream) if passage else None
                    completion = passed or await self._receive(call, answer.parts, stream)
            except ApiError as error:
                calls = [msgspec.structs.replace(call, skipped=error.skip, error=error.message)]
                await self._record(episode, calls)
                raise
            call.cost = self.providers.charge(answer.hosted, completion["usage"]) if answer.hosted else None
            calls = transitions(call, completion)
            if answer.is_recorded:  # nothing was computed
                for each in calls:
                    each.input_tokens = each.output_tokens = 0
            if asked.insertion.has_users_words and self._settings.improve != "both":
                for each in calls:  # the ids would spell the examples, long after their episodes had been deleted
                    each.prompt_ids, each.skipped = [], each.skipped or Skip.SHOWN_EXAMPLES
            await self._record(episode, calls)
            return completion
        except (asyncio.CancelledError, ConnectionError):
            if calls:
                await self._writer.write(lambda store: store.skip_calls([each.id for each in calls], Skip.HUNG_UP))
            else:
                await self._record(episode, [msgspec.structs.replace(call, skipped=Skip.HUNG_UP)])
            raise asyncio.CancelledError from None
        finally:
            self.calls_by_version -= Counter([call.policy_version])

    async def _pass(self, passage: Passage, asked: Asked, answer: Answer, stream: Stream | None) -> Json | None:
        async def send(events: bytes) -> None:
            with self.activity.waiting_for_agent(asked.episode.id):
                await stream.write(events) if stream else None

        if answer.decoding is None:
            return None
        reply = await passage.exchange(asked.call, asked.insertion, answer.decoding, send if stream else None)
        with _reading_a_reply():
            return reply and Cleaner(asked.call).completion(reply)

    async def write_instructions(self, messages: list[Json]) -> str:
        """Its tokens and cost are counted, but it is no call of an agent's."""
        answer = self._answers.for_writer(messages, MAX_WRITTEN_TOKENS)
        completion = await self._receive(Call(episode_id="", response_id="", messages=messages), answer.parts, None)
        usage = completion["usage"]
        cost = (answer.hosted and self.providers.charge(answer.hosted, usage)) or 0.0
        await self._writer.write(
            lambda store: store.add_usage(usage["prompt_tokens"], cost, usage["completion_tokens"])
        )
        return message_text(completion["choices"][0]["message"])

    async def embeddings(self, target: str, request: Json) -> tuple[Json, float]:
        """The provider's reply, and its cost."""
        reply = await self.providers.embeddings(target, request)
        usage = reply.get("usage") or {}
        cost = self.providers.charge(target, usage) or 0.0
        await self._writer.write(lambda store: store.add_usage(usage.get("prompt_tokens") or 0, cost))
        return reply, cost

    async def embed(self, model: str, texts: list[str]) -> list[list[float]]:
        reply, _ = await self.embeddings(model, {"input": texts})
        return [each["embedding"] for each in sorted(reply["data"], key=lambda each: each["index"])]

    async def _receive(self, call: Call, parts: AsyncGenerator[Json], stream: Stream | None) -> Json:
        cleaner = Cleaner(call)
        with _reading_a_reply():
            if stream is None:
                (reply,) = [part async for part in parts]
                return cleaner.completion(reply)
            assembler = Assembler()
            async for part in parts:
                chunk = cleaner.chunk(part)
                assembler.add(part)
                with self.activity.waiting_for_agent(call.episode_id):
                    await stream.chunk(chunk)
            reply = assembler.completion()
            completion = cleaner.completion(reply)
            await stream.chunk(cleaner.unsent_arguments(reply))
            return completion

    async def _record(self, episode: Episode, calls: list[Call]) -> None:
        for call in calls:
            call.ended = time.time()
        is_live = episode.phase == Phase.LIVE
        marks = attribution.reply_marks(calls) if is_live else []
        try:
            for call in calls:
                self.redact.call(call)
        except Exception as error:
            self.activity.note_lost_call(episode.id)
            raise outage(f"The call could not be redacted, so it was not recorded: {type(error).__name__}") from None

        def write(store: Store) -> None:
            if not is_live or live.admit_calls(store, episode, calls):
                store.add_calls(calls, marks)

        try:
            await self._writer.write(write)
        except StoreError as error:
            self.activity.note_lost_call(episode.id)
            raise store_failure(error) from None
        self.metrics.observe(first := calls[0])
        log.debug("Call %s of %a, version %s: %s", first.index, episode.id, first.policy_version, first.skipped or "ok")
        if self._exporter.enabled:
            for call in calls:
                self._exporter.export(call_span(call, episode))
