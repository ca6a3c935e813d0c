"""The path of one model call: attribute it, send it on, store it, and only then let the agent have its end."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

import msgspec
import orjson
from aiohttp import web

from lightning_rl.config import GatewaySettings
from lightning_rl.gateway import attribution, coding_agents, guiding, requests
from lightning_rl.gateway.activity import Activity
from lightning_rl.gateway.engines import Engines
from lightning_rl.gateway.errors import ApiError, outage, store_failure
from lightning_rl.gateway.metrics import Metrics
from lightning_rl.gateway.protocols import Protocol, unservable
from lightning_rl.gateway.providers import Providers
from lightning_rl.gateway.replay import recorded_reply
from lightning_rl.gateway.replies import Cleaner, transitions
from lightning_rl.gateway.tracing.exporter import Exporter
from lightning_rl.gateway.tracing.spans import call_span
from lightning_rl.records import Call, Episode, Fault, Guidance, Json, Phase, Serving, Skip, Status
from lightning_rl.store import Store, StoreError, live
from lightning_rl.store.redaction import Redactor
from lightning_rl.store.writer import Writer
from lightning_rl.system.logs import log
from lightning_rl.system.web_server import json_response
from lightning_rl.system.wire import Assembler

MAX_PROMPTS = 1000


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

    async def write(self, data: bytes) -> None:
        await self.response.prepare(self._request)
        data, self._held = self._held + data, b""
        await self.response.write(data)


class Relay:
    """Takes agents' calls to an engine, a hosted provider or a recorded reply, and records each."""

    def __init__(
        self, settings: GatewaySettings, store: Store, writer: Writer, exporter: Exporter, engine_key: str | None
    ) -> None:
        self._settings, self._store, self._writer, self._exporter = settings, store, writer, exporter
        self.engines = Engines(engine_key, settings.engine_timeout)
        self.providers = Providers(settings)
        self.activity = Activity()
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
        requests.check(chat)
        if protocol.left_out and not chat["tools"]:  # the request is about that tool, and the policy would make it up
            raise unservable(f"A request whose only tool is {protocol.left_out[0]!r:.100}")
        return requests.prepared(chat, self._settings)

    async def count_tokens(self, request: web.Request, protocol: Protocol, own: Episode | None) -> web.Response:
        """The engine's count of the prompt. Where none can be had, an estimate that errs high and says what it is."""
        chat, serving = self.read(protocol, own), self._store.state.serving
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
        stream = Stream(request, protocol, headers) if chat.get("stream") else None
        with self.activity.call(episode) as turn:
            try:
                completion = await self._answer(call, chat, episode, turn, serving, stream)
            except ApiError as error:
                if stream is None or not stream.response.prepared:
                    raise
                await stream.write(protocol.stream_error(error))
                return stream.response
        if stream is None:
            return json_response(protocol.reply(completion), headers=headers)
        await stream.write(protocol.stream_end(completion))
        return stream.response

    async def _record_refusal(
        self, request: web.Request, protocol: Protocol, own: Episode | None, error: ApiError
    ) -> None:
        """Agents often work around a refusal without a word. Under `serve`, a malformed request is not kept."""
        if own is None and error.code != "unsupported":
            return
        name = attribution.named_episode(request) or attribution.session(request) or secrets.token_hex(8)
        episode = own or self.episode(name) or attribution.with_first_call(self.live_episode(name), request, [], 0)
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
        episode_id = (
            attribution.named_episode(request)
            or attribution.session(request)
            or (protocol.continues.episode_id if protocol.continues else None)
            or attribution.continued_episode(self._store, chat["messages"][: -1 if requests.prefill(chat) else None])
            or secrets.token_hex(8)
        )
        known = self.episode(episode_id)
        if known and known.phase != Phase.LIVE and known.status != Status.RUNNING:
            raise ApiError(400, f"The episode {episode_id} has ended.")
        if known:
            return known
        on_trial = serving.candidate is not None and requests.lottery(episode_id, "trial") < self._settings.gate.share
        version = serving.candidate if on_trial else serving.version
        return attribution.with_first_call(self.live_episode(episode_id), request, chat["messages"], version or 0)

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
            (settings.train_agents or settings.ignore_agents)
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

    async def _answer(
        self, call: Call, chat: Json, episode: Episode, turn: int, serving: Serving, stream: Stream | None
    ) -> Json:
        """The completion, once it is stored. A call that fails, or that the agent abandons, is stored as skipped."""
        replay = self.activity.replay(episode, self._store)
        recorded = replay.match(call, chat.get("n") or 1) if replay else None
        hosted = None if recorded else self.providers.route(call.agent, call.model)
        guidance, notes = None if hosted or call.skipped else episode.guidance, call.sampling
        if guidance and (reply := self.activity.next_guided_reply(episode)):
            recorded = guiding.given_choices(call, reply, chat)
        elif guidance and guidance.teacher:
            hosted = self.providers.teacher
        if recorded:
            parts = recorded_reply(recorded, stream is not None)
        elif hosted:
            call.skipped, call.sampling = call.skipped if call.is_aside else Skip.HOSTED, {"route": hosted}
            stated = {} if episode.phase == Phase.LIVE else {"temperature": self._settings.evaluation.temperature}
            parts = self.providers.chat(hosted, chat | stated, requests.token_limit(chat, self._settings))
        elif guidance:
            parts = self._with_guidance(call, chat, episode, turn, serving, guidance)
        else:
            parts = self._sample(call, chat, episode, turn, serving)
        if guidance and (recorded or hosted):
            guiding.mark_as_guided(call, chat)
        call.sampling = call.sampling | notes | requests.prefill(chat)
        calls: list[Call] = []
        self.calls_by_version[call.policy_version] += 1
        try:
            try:
                async with aclosing(parts):
                    completion = await self._receive(call, parts, stream)
            except ApiError as error:
                calls = [msgspec.structs.replace(call, skipped=error.skip, error=error.message)]
                await self._record(episode, calls)
                raise
            call.cost = self.providers.charge(hosted, completion["usage"]) if hosted else None
            calls = transitions(call, completion)
            if recorded:  # nothing was computed
                for each in calls:
                    each.input_tokens = each.output_tokens = 0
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

    def _with_guidance(
        self, call: Call, chat: Json, episode: Episode, turn: int, serving: Serving, guidance: Guidance
    ) -> AsyncGenerator[Json]:
        """Sends the call to the teacher's engine or to the policy, with the guidance's examples if it has any."""
        examples = guidance.examples.get(call.agent or "", [])
        hinted = chat | {"messages": guiding.with_examples(chat["messages"], examples)}
        if guidance.teacher:
            teacher, decoding = self._store.state.teacher, requests.sampling(chat, self._settings, episode, turn, False)
            body = requests.for_engine(hinted, teacher.base, decoding)
            parts = self.engines.send("/v1/chat/completions", body, episode, teacher)
        else:
            parts = self._sample(call, hinted, episode, turn, serving)
        if guidance.teacher or examples:
            guiding.mark_as_guided(call, chat)
        return parts

    def _sample(self, call: Call, chat: Json, episode: Episode, turn: int, serving: Serving) -> AsyncGenerator[Json]:
        """Sends the call to the policy, and notes on it what will answer and how."""
        role = self._settings.role(call.agent)
        # With adapters an episode keeps the version that it began with. Full weights change under it.
        version = episode.policy_version if episode.policy_version in serving.adapters else serving.version
        call.policy_version = version if role else 0
        call.sampling = requests.sampling(chat, self._settings, episode, turn, learns=call.skipped is None)
        if serving.max_context and call.sampling.get("max_tokens", 0) > serving.max_context:
            call.sampling["max_tokens"] = serving.max_context  # vLLM would refuse it
        if not serving.seeded and episode.phase != Phase.LIVE:
            del call.sampling["seed"]
        call.constrained = requests.is_constrained(chat)
        call.skipped = call.skipped or (None if requests.is_text(chat) else Skip.NOT_TEXT)
        if self._settings.learn and episode.phase == Phase.LIVE and not requests.is_fair_draw(call.sampling):
            call.skipped = call.skipped or Skip.NOT_SAMPLED
        model = serving.adapters.get(version, {}).get(role or "", serving.base)
        body = requests.for_engine(chat, model, call.sampling)
        return self.engines.send("/v1/chat/completions", body, episode, serving)

    async def _receive(self, call: Call, parts: AsyncGenerator[Json], stream: Stream | None) -> Json:
        cleaner = Cleaner(call)
        try:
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
        except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise outage(f"The engine's reply is malformed: {type(error).__name__}: {error}") from None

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
