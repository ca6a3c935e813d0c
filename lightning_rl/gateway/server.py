"""The gateway's routes, and its process."""

import asyncio
import contextlib
import gc
import logging
import os
import secrets
import signal
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pkgutil import resolve_name
from typing import Annotated

import msgspec
import uvloop
from aiohttp import web
from aiohttp.http import HttpProcessingError
from aiohttp.typedefs import Handler

from lightning_rl.errors import InputError
from lightning_rl.gateway import attribution
from lightning_rl.gateway.access import Access, let_in, offered_keys
from lightning_rl.gateway.bodies import JSON_PARTS, OTLP_PARTS, Bodies, busy
from lightning_rl.gateway.errors import ApiError
from lightning_rl.gateway.leases import Leases
from lightning_rl.gateway.pool import Closed, GatewaySpec
from lightning_rl.gateway.protocols import Protocol
from lightning_rl.gateway.protocols.chat import ChatCompletions
from lightning_rl.gateway.protocols.messages import Messages
from lightning_rl.gateway.protocols.responses import Responses
from lightning_rl.gateway.relay import Relay, store_failure
from lightning_rl.gateway.tracing import otlp
from lightning_rl.gateway.tracing.exporter import Exporter
from lightning_rl.gateway.tracing.spans import episode_span
from lightning_rl.records import MAX_REWARD, Episode, Phase, Reward, Span, Status
from lightning_rl.store import Store, StoreError, erase
from lightning_rl.store.writer import Writer
from lightning_rl.system.keys import episode_of
from lightning_rl.system.service import Channel
from lightning_rl.system.wire import json_response, listen

MAX_REQUESTS = 10_000
PROTOCOLS: dict[str, type[Protocol]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/responses": Responses,
    "/v1/messages": Messages,
}

Route = Callable[[web.Request, Episode | None], Awaitable[web.StreamResponse]]
_Name = Annotated[str, msgspec.Meta(min_length=1, max_length=attribution.MAX_NAME)]


class PostedReward(msgspec.Struct, forbid_unknown_fields=True):
    value: Annotated[float, msgspec.Meta(ge=-MAX_REWARD, le=MAX_REWARD)]
    episode_id: str | None = None
    response_id: str | None = None
    name: _Name | None = None
    agent: _Name | None = None


class Gateway:
    def __init__(self, spec: GatewaySpec) -> None:
        self.settings, run_dir = spec.settings, spec.run_dir
        self._run_dir, self._id, self._pages = run_dir, spec.id, spec.pages
        self._store, self._writer, self.exporter = Store(run_dir), Writer(run_dir), Exporter()
        self._access = Access(self._store, spec.key, spec.private, spec.runs_agents)
        self._relay = Relay(self.settings, self._store, self._writer, self.exporter, spec.engine_key)
        self._bodies, self._requests = Bodies(), 0

    def application(self) -> web.Application:
        app = web.Application(middlewares=[self._unknown_routes])
        app.router.add_get("/health", self.health)
        for_agents: list[tuple[str, str, Route]] = [
            *(("POST", path, partial(self.model_call, protocol)) for path, protocol in PROTOCOLS.items()),
            ("POST", "/v1/messages/count_tokens", self.count_tokens),
            ("GET", "/v1/models", self.models),
            ("POST", "/v1/embeddings", self.embeddings),
            ("POST", "/v1/traces", self.traces),
        ]
        for_owner: list[tuple[str, str, Route]] = [
            ("POST", "/v1/rewards", self.rewards),
            ("POST", "/v1/episodes/{id}/end", self.end),
            ("DELETE", "/v1/episodes/{id}", self.delete),
        ]
        for prefix in ("", "/e/{episode}"):
            for method, path, route in for_agents + for_owner:
                shape = PROTOCOLS.get(path.removesuffix("/count_tokens"), Protocol)
                app.router.add_route(
                    method, prefix + path, self._guarded(route, (method, path, route) in for_agents, shape)
                )
        app.router.add_get("/metrics", self._guarded(self.metrics))
        for path, page in resolve_name(self._pages)([self._run_dir]).routes():
            app.router.add_get(path, self._for_browsers(page))
        app.router.add_get("/control/load", self._guarded(self.load))
        app.router.add_get("/control/episodes/{id}/waited", self._guarded(self.waited))
        app.router.add_post("/control/episodes/{id}/close", self._guarded(self.close))
        leases = Leases(self._store, self._writer, self._bodies, self._relay.activity)
        app.router.add_post("/v1/leases", self._guarded(leases.take))
        app.router.add_post("/v1/leases/renew", self._guarded(leases.renew))
        app.router.add_post("/v1/leases/{id}/waited", self._guarded(self.waited))
        app.router.add_post("/v1/leases/{id}/close", self._guarded(leases.close))
        app.router.add_post("/v1/leases/{id}/result", self._guarded(leases.settle))
        return app

    def _guarded(self, route: Route, for_agents: bool = False, shape: type[Protocol] = Protocol) -> Handler:
        async def handler(request: web.Request) -> web.StreamResponse:
            self._requests += 1
            try:
                if self._requests > MAX_REQUESTS and for_agents:
                    raise busy()
                return await route(request, self._access.caller(request, for_agents))
            except (ApiError, InputError, StoreError) as failure:
                error = self._refusal(request, failure, shape is not Protocol)
                retry = {"retry-after": "1"} if error.status == 503 else {}
                return json_response(shape.error(error), error.status, request.get("reply_headers", {}) | retry)
            except ConnectionError:  # the client has gone, and aiohttp has yet to notice
                raise asyncio.CancelledError from None
            finally:
                self._requests -= 1
                self._bodies.release(request)

        return handler

    def _refusal(self, request: web.Request, failure: Exception, of_a_call: bool) -> ApiError:
        """An agent that a failing store or a full gateway turns away must not be blamed for what it does next."""
        if isinstance(failure, StoreError):
            error = store_failure(failure)
        else:
            error = failure if isinstance(failure, ApiError) else ApiError(400, str(failure))
        if of_a_call and (isinstance(failure, StoreError) or error.code == "overloaded"):
            for name in filter(None, [request.match_info.get("episode"), *map(episode_of, offered_keys(request))]):
                self._relay.activity.note_lost_call(name[: attribution.MAX_NAME])
        return error

    def _for_browsers(self, page: Handler) -> Handler:
        guarded = self._guarded(lambda request, _: page(request))

        async def handler(request: web.Request) -> web.StreamResponse:
            response = await guarded(request)
            if response.status == 401 and "key" in request.query and not self._access.private:
                return let_in(request)
            if response.status == 401:
                response.headers["WWW-Authenticate"] = 'Basic realm="lightning-rl: the password is the key"'
            return response

        return handler

    @web.middleware
    async def _unknown_routes(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if (missing := request.match_info.http_exception) is None:
            return await handler(request)

        async def refuse(request: web.Request, _: Episode | None) -> web.StreamResponse:
            raise ApiError(
                missing.status, f"There is no route {request.method} {request.raw_path!a}. A base URL ends in /v1."
            )

        return await self._guarded(refuse, for_agents=True)(request)

    async def health(self, _: web.Request) -> web.Response:
        ready = False
        with contextlib.suppress(StoreError):
            ready = bool(self._store.state.serving.replicas) or "*" in self.settings.route
        return json_response({"ready": ready}, 200 if ready else 503)

    async def metrics(self, request: web.Request, own: Episode | None) -> web.Response:
        return web.Response(body=self._relay.metrics.text(), headers={"Content-Type": "text/plain; version=0.0.4"})

    async def model_call(
        self, protocol: type[Protocol], request: web.Request, own: Episode | None
    ) -> web.StreamResponse:
        return await self._relay.handle(request, protocol(await self._bodies.json(request)), own)

    async def count_tokens(self, request: web.Request, own: Episode | None) -> web.Response:
        return await self._relay.count_tokens(request, Messages(await self._bodies.json(request)), own)

    async def models(self, request: web.Request, own: Episode | None) -> web.Response:
        names = [name for name in (self._store.state.serving.base, *self.settings.route) if name not in ("", "*")]
        data = [{"id": name, "object": "model", "created": 0, "owned_by": "lightning-rl"} for name in names]
        return json_response({"object": "list", "data": data})

    async def embeddings(self, request: web.Request, own: Episode | None) -> web.Response:
        started, named = time.time(), attribution.named_episode(request)
        target, reply = await self._relay.providers.embeddings(await self._bodies.json(request))
        usage = reply.get("usage") or {}
        cost = self._relay.providers.charge(target, usage)
        await self._writer.write(lambda store: store.add_usage(usage.get("prompt_tokens") or 0, cost or 0.0))
        if episode := own or self._home(named):
            span = Span(
                trace_id=episode.trace_id,
                span_id=secrets.token_hex(8),
                parent_id=episode.span_id,
                name=f"embeddings {target}",
                started=started,
                ended=time.time(),
                attributes={
                    "gen_ai.operation.name": "embeddings",
                    "gen_ai.request.model": target,
                    "lightning_rl.cost": cost or 0.0,
                },
            )
            await self._keep([span], episode)
        return json_response(reply)

    async def traces(self, request: web.Request, own: Episode | None) -> web.Response:
        as_json = request.content_type == "application/json"
        payload = await self._bodies.read(request, JSON_PARTS if as_json else OTLP_PARTS)
        for key in (key.encode(errors="replace") for key in offered_keys(request) if len(key) >= 12):
            payload = payload.replace(key, b"*" * len(key))  # instrumented HTTP clients may record their headers
        try:
            spans = otlp.decode(payload, as_json)
        except ValueError as error:
            raise ApiError(400, f"The body is not an OTLP trace export: {error}.") from None
        episode = own or self._home(attribution.named_episode(request, by_trace=False))
        for span in spans:
            # The traces that an agent began itself go under its episode, so that each episode is one tree.
            home = episode or (None if span.parent_id else self._relay.episode(span.trace_id))
            if home:
                span.trace_id, span.parent_id = home.trace_id, span.parent_id or home.span_id
        await self._keep(spans, episode)
        return json_response({}) if as_json else web.Response(content_type="application/x-protobuf")

    def _home(self, episode_id: str | None) -> Episode | None:
        """The episode that spans go under. They may come before its first call."""
        return (self._relay.episode(episode_id) or self._relay.live_episode(episode_id)) if episode_id else None

    async def _keep(self, spans: list[Span], episode: Episode | None) -> None:
        for span in spans:
            span.name, span.attributes, span.error = self._relay.redact([span.name, span.attributes, span.error])
        await self._writer.write(lambda store: store.put_spans(spans, episode.id if episode else None))
        for span in spans:
            self.exporter.export(span)

    async def rewards(self, request: web.Request, own: Episode | None) -> web.Response:
        try:
            posted = msgspec.convert(await self._bodies.json(request), PostedReward)
        except msgspec.ValidationError as error:
            raise ApiError(400, f"A reward needs a finite number as its `value`, and a target: {error}.") from None
        episode_id = posted.episode_id or attribution.checked_name(request.match_info.get("episode"), "An episode's id")
        if posted.response_id:
            call = self._store.call(posted.response_id)
            if call is None or episode_id not in (None, call.episode_id):
                raise ApiError(404, f"There is no reply with the id {posted.response_id!r}.")
            episode_id = call.episode_id
        if not episode_id:
            raise ApiError(400, "A reward needs an `episode_id` or a `response_id`.")
        episode = self._known(episode_id)
        if episode.phase != Phase.LIVE and episode.status == Status.RUNNING and self._access.open:
            raise ApiError(403, "The gate is running this episode, and its agent cannot grade itself.")
        reward = Reward(posted.value, posted.name or "reward", posted.response_id, posted.agent)

        def write(store: Store) -> None:
            store.add_episode(episode)
            store.put_rewards(episode.id, [reward])

        await self._writer.write(write)
        self._relay.metrics.rewards.inc()
        return json_response(msgspec.to_builtins(posted) | {"episode_id": episode.id, "name": reward.name})

    def _known(self, episode_id: str) -> Episode:
        episode = self._relay.episode(episode_id)
        if episode is None:
            raise ApiError(404, f"There is no episode with the id {episode_id!r}.")
        return episode

    async def end(self, request: web.Request, own: Episode | None) -> web.Response:
        episode = self._known(attribution.checked_name(request.match_info["id"], "An episode's id") or "")
        if episode.phase != Phase.LIVE:
            raise ApiError(400, "This episode belongs to the runner, and ends when its agent does.")
        await self._writer.write(lambda store: store.add_episode(episode))  # its first call may still be under way
        await self._end(episode)
        return json_response({"episode_id": episode.id, "status": Status.COMPLETED})

    async def delete(self, request: web.Request, own: Episode | None) -> web.Response:
        episode = self._known(attribution.checked_name(request.match_info["id"], "An episode's id") or "")
        if self._relay.activity.calls(episode.id) or (episode.phase != Phase.LIVE and episode.status == Status.RUNNING):
            raise ApiError(409, "The episode is under way. Delete it once it has ended.")
        await asyncio.to_thread(erase, self._run_dir, [episode.id])
        return json_response({"episode_id": episode.id, "deleted": True})

    async def _end(self, episode: Episode) -> None:
        # A judge scores what nobody has rewarded, so with one an episode is due as it ends.
        due = {"due": time.time()} if self.settings.learn and self.settings.reward and not episode.trained_step else {}
        if await self._writer.write(lambda store: store.end_episode(episode.id, Status.COMPLETED, **due)):
            episode = msgspec.structs.replace(episode, status=Status.COMPLETED, ended=time.time())
            episode.rewards = self._store.rewards(episode.id)
            episode.reward = episode.score(self.settings.reward_weights)
            self.exporter.export(episode_span(episode))

    async def sweep(self) -> None:
        pause = min(5, self.settings.idle_seconds / 2)
        while True:
            await asyncio.sleep(pause)
            self._relay.activity.forget_quiet(2 * self.settings.timeout + 600)
            with contextlib.suppress(StoreError):  # a failing store is tried again next time
                await self._end_idle_episodes(pause)

    async def _end_idle_episodes(self, pause: float) -> None:
        """Several gateways each note their calls under way in the store, and give the others time to do so."""
        activity, seconds = self._relay.activity, self.settings.idle_seconds
        if self.settings.gateways > 1 or self._store.state.joined_gateways:
            seconds += 2 * pause
            if calling := activity.live():
                await self._writer.write(lambda store: store.touch_episodes(calling))
        idle = self._store.running(Phase.LIVE, idle_since=time.time() - seconds)
        endings = [self._end(episode) for episode in idle if not activity.calls(episode.id)]
        await asyncio.gather(*endings, return_exceptions=True)

    # The trainer's own routes

    async def load(self, request: web.Request, own: Episode | None) -> web.Response:
        providers = self._relay.providers
        return json_response(
            {
                "id": self._id,
                "calls": self._relay.engines.in_flight,
                "versions": list(self._relay.versions),
                "cost": providers.cost,
                "exhausted": providers.exhausted,
                "refusal": providers.refusal,
            }
        )

    async def waited(self, request: web.Request, own: Episode | None) -> web.Response:
        return json_response(self._relay.activity.waited(request.match_info["id"]))

    async def close(self, request: web.Request, own: Episode | None) -> web.Response:
        return json_response(
            msgspec.to_builtins(Closed("", await self._relay.activity.close(request.match_info["id"])))
        )


def _is_our_fault(record: logging.LogRecord) -> bool:
    """aiohttp logs a traceback for each malformed request, and it quotes the headers, keys included."""
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | web.RequestPayloadError))


def main(channel: Channel, spec: GatewaySpec) -> None:
    async def serve() -> None:
        gateway = Gateway(spec)
        runner = await listen(gateway.application(), gateway.settings.host, spec.port, handler_cancellation=True)
        gc.freeze()  # so that the collector never walks the imported modules
        channel.send(runner.addresses[0][:2])
        sweeper = asyncio.create_task(gateway.sweep())
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, sweeper.cancel)
        await asyncio.wait([sweeper])
        gateway.exporter.close()
        if not sweeper.cancelled():
            sweeper.result()
        os._exit(0)  # everything acknowledged is stored, and open connections need no farewell

    logging.getLogger("aiohttp.server").addFilter(_is_our_fault)
    uvloop.run(serve())
