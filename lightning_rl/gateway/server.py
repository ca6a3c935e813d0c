"""The gateway's routes, and its process."""

import asyncio
import contextlib
import gc
import logging
import os
import secrets
import signal
import time
from collections.abc import Callable
from functools import partial
from pkgutil import resolve_name

import msgspec
import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError

from lightning_rl.engines.fleet import Load
from lightning_rl.gateway import attribution
from lightning_rl.gateway.access import Access, Guard, offered_keys
from lightning_rl.gateway.bodies import JSON_PARTS, OTLP_PARTS, Bodies
from lightning_rl.gateway.errors import ApiError
from lightning_rl.gateway.leases import Leases, struct_response
from lightning_rl.gateway.pool import Closed, GatewaySpec
from lightning_rl.gateway.protocols import Protocol
from lightning_rl.gateway.protocols.chat import ChatCompletions
from lightning_rl.gateway.protocols.messages import Messages
from lightning_rl.gateway.protocols.responses import Responses
from lightning_rl.gateway.relay import Relay
from lightning_rl.gateway.rewards import known_episode, read_reward
from lightning_rl.gateway.tracing import otlp
from lightning_rl.gateway.tracing.exporter import Exporter
from lightning_rl.gateway.tracing.spans import episode_span
from lightning_rl.records import Episode, Json, Phase, Span, Status
from lightning_rl.store import Store, StoreError, erase
from lightning_rl.store.writer import Writer
from lightning_rl.system.compact import CompactEpisode
from lightning_rl.system.service import Channel
from lightning_rl.system.web_server import json_response, listen
from lightning_rl.text import as_text

PROTOCOLS: dict[str, type[Protocol]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}


class Gateway:
    """Answers agents, the run's owner, the trainer and its workers, and ends the live episodes that fall idle."""

    def __init__(self, spec: GatewaySpec, exporter: Exporter) -> None:
        self._spec, self._settings, self._exporter = spec, spec.settings, exporter
        self._store, self._writer, self._bodies = Store(spec.run_dir), Writer(spec.run_dir), Bodies()
        self._access = Access(self._store, spec.key, spec.private, spec.runs_agents)
        retriever = resolve_name(spec.retriever)
        self._relay = Relay(self._settings, self._store, self._writer, exporter, spec.engine_key, retriever)

    def application(self) -> web.Application:
        guard = Guard(self._access, self._bodies, self._relay.activity.note_lost_call)
        leases = Leases(self._store, self._writer, self._bodies, self._relay.activity.id)
        app = web.Application(middlewares=[guard.unknown_routes])
        get, post = app.router.add_get, app.router.add_post
        for root in ("", "/e/{episode}"):
            for path, protocol in PROTOCOLS.items():
                post(root + path, guard.wrap(partial(self.model_call, protocol), protocol))
            post(f"{root}/v1/messages/count_tokens", guard.wrap(self.count_tokens, Messages))
            get(f"{root}/v1/models", guard.wrap(self.models), allow_head=False)
            post(f"{root}/v1/embeddings", guard.wrap(self.embeddings))
            post(f"{root}/v1/traces", guard.for_exporters(self.traces))
            post(f"{root}/v1/metrics", guard.for_exporters(partial(self.other_signal, otlp.decline_metrics)))
            post(f"{root}/v1/logs", guard.for_exporters(partial(self.other_signal, otlp.decline_logs)))
            post(f"{root}/v1/events", guard.wrap(self.events))
            post(f"{root}/v1/rewards", guard.for_owner(self.rewards))
            post(root + "/v1/episodes/{id}/end", guard.for_owner(self.end))
            app.router.add_delete(root + "/v1/episodes/{id}", guard.for_owner(self.delete))
        get("/health", self.health)
        get("/metrics", guard.for_owner(self.metrics))
        guard.add_pages(app, resolve_name(self._spec.pages)([self._spec.run_dir]).routes())
        get("/control/load", guard.for_owner(self.load))
        post("/control/episodes/{id}/waited", guard.for_owner(self.waited))
        post("/control/episodes/{id}/close", guard.for_owner(self.close))
        post("/control/write", guard.for_owner(self.write))
        post("/control/embed", guard.for_owner(self.embed))
        post("/v1/leases", guard.for_owner(leases.take))
        post("/v1/leases/renew", guard.for_owner(leases.renew))
        post("/v1/leases/{id}/result", guard.for_owner(leases.settle))
        return app

    async def health(self, _: web.Request) -> web.Response:
        ready = False
        with contextlib.suppress(StoreError):
            ready = bool(self._store.state.serving.replicas) or "*" in self._settings.route
        return json_response({"ready": ready}, 200 if ready else 503)

    async def metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=self._relay.metrics.text(), headers={"Content-Type": "text/plain; version=0.0.4"})

    async def model_call(self, shape: type[Protocol], request: web.Request, own: Episode | None) -> web.StreamResponse:
        return await self._relay.handle(request, shape(await self._bodies.json(request)), own)

    async def count_tokens(self, request: web.Request, own: Episode | None) -> web.Response:
        return await self._relay.count_tokens(request, Messages(await self._bodies.json(request)), own)

    async def models(self, request: web.Request, own: Episode | None) -> web.Response:
        serving = self._store.state.serving
        names = [name for name in (serving.base, *self._settings.route) if name not in ("", "*")]
        data: list[Json] = [{"id": name, "object": "model", "created": 0, "owned_by": "lightning-rl"} for name in names]
        if serving.base and serving.max_context:
            data[0]["max_model_len"] = serving.max_context
        return json_response({"object": "list", "data": data})

    async def embeddings(self, request: web.Request, own: Episode | None) -> web.Response:
        started, named = time.time(), attribution.named_episode(request)
        body = await self._bodies.json(request)
        target = self._relay.providers.embeddings_route(body.get("model"))
        reply, cost = await self._relay.embeddings(target, body)
        if episode := own or self._parent_of_spans(named):
            attributes = {"gen_ai.operation.name": "embeddings", "gen_ai.request.model": target}
            attributes["gen_ai.provider.name"] = "lightning_rl"
            span = Span(
                trace_id=episode.trace_id if episode.task_id else attribution.trace_of(request, episode),
                span_id=secrets.token_hex(8),
                parent_id=episode.span_id,
                name=f"embeddings {target}",
                started=started,
                ended=time.time(),
                attributes=attributes | {"lightning_rl.cost": cost},
            )
            await self._store_spans([span], episode)
        return json_response(reply)

    async def traces(self, request: web.Request, own: Episode | None) -> web.Response:
        as_json = request.content_type == otlp.JSON
        payload = await self._bodies.read(request, JSON_PARTS if as_json else OTLP_PARTS)
        for key in (key.encode(errors="replace") for key in offered_keys(request) if len(key) >= 12):
            payload = payload.replace(key, b"*" * len(key))  # instrumented HTTP clients may record their headers
        try:
            spans = otlp.decode(payload, as_json)
        except ValueError as error:
            raise ApiError(400, f"The body is not an OTLP trace export: {error}.") from None
        episode = own or self._parent_of_spans(attribution.named_episode(request, by_trace=False))
        for span in spans:
            # The traces that an agent began itself go under its episode, so that each episode is one tree.
            home = episode or (None if span.parent_id else self._relay.episode(span.trace_id))
            if home:
                span.trace_id, span.parent_id = home.trace_id, span.parent_id or home.span_id
        await self._store_spans(spans, episode)
        return json_response({}) if as_json else web.Response(content_type=otlp.PROTOBUF)

    async def other_signal(
        self, decline: Callable[[bytes, bool], bytes], request: web.Request, _: Episode | None
    ) -> web.Response:
        """One variable points all of an agent's exporters here, so those of metrics and logs need an answer too."""
        as_json = request.content_type == otlp.JSON
        try:
            reply = decline(await self._bodies.read(request, JSON_PARTS if as_json else OTLP_PARTS), as_json)
        except ValueError as error:
            raise ApiError(400, f"The body is not an OTLP export: {error}.") from None
        return web.Response(body=reply, content_type=otlp.JSON if as_json else otlp.PROTOBUF)

    async def events(self, request: web.Request, own: Episode | None) -> web.Response:
        """Agent Lightning's. Each is kept as a span, so a posted reward counts only with `--reward posted`."""
        body, now = await self._bodies.json(request), time.time()
        kind, data = body.get("event_type"), body.get("data", {})
        if not (own and isinstance(kind, str) and isinstance(data, dict)):
            raise ApiError(400, "An event needs an `event_type` and its `data`, from an agent of `train` or `eval`.")
        ids = {"trace_id": own.trace_id, "span_id": secrets.token_hex(8), "parent_id": own.span_id}
        values = {name: value if isinstance(value, int | float) else as_text(value) for name, value in data.items()}
        await self._store_spans([Span(**ids, name=f"event {kind}", started=now, ended=now, attributes=values)], own)
        return json_response(body)

    def _parent_of_spans(self, episode_id: str | None) -> Episode | None:
        """Spans may come before their episode's first call."""
        return (self._relay.episode(episode_id) or self._relay.live_episode(episode_id)) if episode_id else None

    async def _store_spans(self, spans: list[Span], episode: Episode | None) -> None:
        for span in spans:
            span.name, span.attributes, span.error = self._relay.redact([span.name, span.attributes, span.error])
        await self._writer.write(lambda store: store.put_spans(spans, episode.id if episode else None))
        for span in spans:
            self._exporter.export(span)

    async def rewards(self, request: web.Request) -> web.Response:
        body, in_path = await self._bodies.json(request), request.match_info.get("episode")
        posted, episode = read_reward(body, in_path, self._store, self._relay.episode)
        if episode.phase != Phase.LIVE and episode.status == Status.RUNNING and self._access.open:
            raise ApiError(403, "The gate is running this episode, and its agent cannot grade itself.")
        reply = await self._writer.write(lambda store: posted.put(store, episode, self._relay.redact))
        self._relay.metrics.rewards.inc()
        return json_response(reply)

    def _named(self, request: web.Request) -> Episode:
        episode_id = attribution.checked_name(request.match_info["id"], "An episode's id")
        return known_episode(episode_id or "", self._relay.episode)

    async def end(self, request: web.Request) -> web.Response:
        episode = self._named(request)
        if episode.phase != Phase.LIVE:
            raise ApiError(400, "This episode belongs to the runner, and ends when its agent does.")
        await self._writer.write(lambda store: store.add_episode(episode))  # its first call may still be under way
        await self._end(episode)
        return json_response({"episode_id": episode.id, "status": Status.COMPLETED})

    async def delete(self, request: web.Request) -> web.Response:
        episode = self._named(request)
        if self._relay.activity.calls(episode.id) or (episode.phase != Phase.LIVE and episode.status == Status.RUNNING):
            raise ApiError(409, "The episode is under way. Delete it once it has ended.")
        await asyncio.to_thread(erase, self._spec.run_dir, [episode.id])
        return json_response({"episode_id": episode.id, "deleted": True})

    async def _end(self, episode: Episode) -> None:
        # A judge scores what nobody has rewarded, so with one an episode awaits its step as soon as it ends.
        is_judged = self._settings.learn and self._settings.reward and not episode.trained_step
        queued = {"due": time.time()} if is_judged else {}
        if await self._writer.write(lambda store: store.end_episode(episode.id, Status.COMPLETED, **queued)):
            episode = msgspec.structs.replace(episode, status=Status.COMPLETED, ended=time.time())
            episode.rewards = self._store.rewards(episode.id)
            episode.reward = episode.score(self._settings.reward_weights, with_calls=True)
            self._exporter.export(episode_span(episode))

    async def sweep(self) -> None:
        pause = min(5, self._settings.idle_seconds / 2)
        while True:
            await asyncio.sleep(pause)
            self._relay.activity.forget_quiet(2 * self._settings.timeout + 600)
            with contextlib.suppress(StoreError):  # a failing store is tried again next time
                await self._end_idle_episodes(pause)
                await self._relay.additions.retriever.prepare(self._store.state.serving.version)

    async def _end_idle_episodes(self, pause: float) -> None:
        """Several gateways each note their calls under way in the store, and give the others time to do so."""
        activity, seconds = self._relay.activity, self._settings.idle_seconds
        if self._settings.gateways > 1 or self._store.state.joined_gateways:
            seconds += 2 * pause
            if calling := activity.live():
                await self._writer.write(lambda store: store.touch_episodes(calling))
        idle = self._store.running(Phase.LIVE, idle_since=time.time() - seconds)
        endings = [self._end(episode) for episode in idle if not activity.calls(episode.id)]
        await asyncio.gather(*endings, return_exceptions=True)

    # For the trainer and its workers

    async def load(self, _: web.Request) -> web.Response:
        calls, versions, hosted = self._relay.engines.in_flight, [*self._relay.calls_by_version], self._relay.providers
        load = Load(calls, versions, hosted.cost, hosted.exhausted, hosted.refusal, self._spec.id)
        load.silent = sorted(self._relay.engines.silent)
        return struct_response(load)

    async def write(self, request: web.Request) -> web.Response:
        return json_response(await self._relay.write_instructions((await self._bodies.json(request))["messages"]))

    async def embed(self, request: web.Request) -> web.Response:
        return json_response(await self._relay.embed(**await self._bodies.json(request)))

    async def waited(self, request: web.Request) -> web.Response:
        return json_response(self._relay.activity.waited(request.match_info["id"]))

    async def close(self, request: web.Request) -> web.Response:
        """The episode's agent has ended. A worker has no store, so it asks for the record too."""
        activity, episode_id = self._relay.activity, request.match_info["id"]
        recorded = await activity.close(episode_id)
        episode = self._store.episode(episode_id) if "record" in request.query else None
        record = CompactEpisode.of(self._store.with_details(episode, {})) if episode else None
        return struct_response(Closed(recorded, activity.id, record))


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each malformed request, and it quotes the headers, keys included."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


def main(channel: Channel, spec: GatewaySpec) -> None:
    async def serve() -> None:
        gateway = Gateway(spec, exporter := Exporter())
        runner = await listen(gateway.application(), spec.settings.host, spec.port, handler_cancellation=True)
        gc.freeze()  # so that the collector never walks the imported modules
        gc.set_threshold(20_000)  # nor, again and again, the parsed replies of the calls that are under way
        channel.send(runner.addresses[0][:2])
        sweeper = asyncio.create_task(gateway.sweep())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, sweeper.cancel)
        await asyncio.wait([sweeper])
        exporter.close()
        if not sweeper.cancelled():
            sweeper.result()
        os._exit(0)  # everything acknowledged is stored, and open connections need no farewell

    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    uvloop.run(serve())
