"""Who answers a call: a recorded reply, its guidance, a hosted provider, the teacher's engine or the policy."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass

from lightning_rl.config import GatewaySettings
from lightning_rl.gateway import guiding, requests
from lightning_rl.gateway.activity import Activity
from lightning_rl.gateway.additions import Insertion
from lightning_rl.gateway.engines import Engines
from lightning_rl.gateway.providers import Providers
from lightning_rl.gateway.replay import recorded_reply
from lightning_rl.records import Call, Episode, Json, Phase, Serving, Skip
from lightning_rl.store import Store

_CHAT = "/v1/chat/completions"


@dataclass(frozen=True)
class Asked:
    """One call, with all that decides its answer."""

    call: Call
    chat: Json  # the request in chat form, as the agent sent it
    episode: Episode
    turn: int
    serving: Serving
    insertion: Insertion


@dataclass(frozen=True)
class Answer:
    """Nothing is sent until its `parts` are read."""

    parts: AsyncGenerator[Json]  # the reply in chat form, or its chunks
    hosted: str | None = None  # the PROVIDER/MODEL that gives it
    decoding: Json | None = None  # what we set for that model, if it answers in the policy's place
    is_recorded: bool = False


class Answers:
    """Chooses, and notes on the call what will answer it and how."""

    def __init__(
        self, settings: GatewaySettings, store: Store, engines: Engines, providers: Providers, activity: Activity
    ) -> None:
        self._settings, self._store, self._activity = settings, store, activity
        self._engines, self._providers = engines, providers

    def choose(self, asked: Asked) -> Answer:
        call, chat, episode = asked.call, asked.chat, asked.episode
        is_streamed, replay = bool(chat.get("stream")), self._activity.replay(episode, self._store)
        if recorded := replay and replay.match(call, chat.get("n") or 1):
            return Answer(recorded_reply(recorded, is_streamed), is_recorded=True)
        route = self._providers.route(call.agent, call.model)
        # A hosted model has no weights to guide, but it does have a prompt.
        guidance = None if call.skipped or (route and self._settings.improves_weights) else episode.guidance
        if guidance and (reply := self._activity.next_guided_reply(episode)):
            choices = guiding.given_choices(call, reply, chat)
            answer = Answer(recorded_reply(choices, is_streamed), is_recorded=True)
        elif guidance and guidance.teacher:
            answer = self._teacher(asked)
        else:
            answer = self._hosted(asked, route) if route else Answer(self._sample(asked))
        if guidance and (answer.is_recorded or guidance.teacher or guidance.examples.get(call.agent or "")):
            guiding.mark_as_guided(call, chat)
        return answer

    def _prompted(self, asked: Asked) -> Json:
        """The request with the version's additions, and with its guidance's hint if it has one."""
        guidance, messages = None if asked.call.skipped else asked.episode.guidance, asked.chat["messages"]
        if hint := guidance and guidance.examples.get(asked.call.agent or ""):
            messages = guiding.with_examples(messages, hint)
        return asked.chat | {"messages": asked.insertion.into_chat(messages)}

    def _is_attempt(self, asked: Asked) -> bool:
        """Whether it is a learning agent's own try. A proposal of instructions is measured, as in an evaluation."""
        guidance = asked.episode.guidance
        return not asked.call.skipped and not (guidance and (guidance.teacher or guidance.instructions is not None))

    def _hosted(self, asked: Asked, target: str) -> Answer:
        call, settings, prompted = asked.call, self._settings, self._prompted(asked)
        explores = settings.improves_prompt and asked.episode.phase == Phase.TRAIN and self._is_attempt(asked)
        temperature = settings.temperature if explores else settings.evaluation.temperature
        decoding = {} if asked.episode.phase == Phase.LIVE else {"temperature": temperature}
        decoding |= (limit := requests.token_limit(asked.chat, settings))
        call.skipped, call.sampling = call.skipped if call.is_aside else Skip.HOSTED, {"route": target} | limit
        return Answer(self._providers.chat(target, prompted, decoding), target, decoding)

    def _teacher(self, asked: Asked) -> Answer:
        if target := self._providers.teacher:
            return Answer(self._hosted(asked, target).parts, target)
        teacher = self._store.state.teacher
        decoding = requests.sampling(asked.chat, self._settings, asked.episode, asked.turn, learns=False)
        body = requests.for_engine(self._prompted(asked), teacher.base, decoding)
        return Answer(self._engines.send(_CHAT, body, asked.episode, teacher))

    def _sample(self, asked: Asked) -> AsyncGenerator[Json]:
        call, chat, episode, serving = asked.call, self._prompted(asked), asked.episode, asked.serving
        settings, role = self._settings, self._settings.role(call.agent)
        # With adapters an episode keeps the version that it began with. Full weights change under it.
        version = episode.policy_version if episode.policy_version in serving.adapters else serving.version
        call.policy_version = version if role else 0
        is_live = episode.phase == Phase.LIVE
        explores = self._is_attempt(asked) and (settings.improves_weights or not is_live)
        call.sampling = requests.sampling(chat, settings, episode, asked.turn, learns=explores)
        if serving.max_context and call.sampling.get("max_tokens", 0) > serving.max_context:
            call.sampling["max_tokens"] = serving.max_context  # vLLM would refuse it
        if not serving.seeded and not is_live:
            del call.sampling["seed"]
        call.constrained = requests.is_constrained(chat)
        call.skipped = call.skipped or requests.why_unreadable(chat["messages"])
        if settings.learn and explores and is_live and not requests.is_fair_draw(call.sampling):
            call.skipped = call.skipped or Skip.NOT_SAMPLED
        model = serving.adapters.get(version, {}).get(role or "", serving.base)
        return self._engines.send(_CHAT, requests.for_engine(chat, model, call.sampling), episode, serving)

    def for_writer(self, messages: list[Json], max_tokens: int) -> Answer:
        """To a request of the trainer's own: from the teacher, or without one from the model that answers the agent."""
        chat, teacher, serving = {"messages": messages}, self._store.state.teacher, self._store.state.serving
        hosted = self._providers.teacher or (None if teacher.base else self._providers.route(None, ""))
        if hosted or not (teacher.base or serving.base):
            target = hosted or self._providers.first_route
            return Answer(self._providers.chat(target, chat, {"max_tokens": max_tokens}), target)
        engine = teacher if teacher.base else serving
        body = requests.for_engine(
            chat, engine.base, {"max_tokens": min(max_tokens, (engine.max_context or 4096) // 4)}
        )
        return Answer(self._engines.send(_CHAT, body, Episode(task_id="", phase=Phase.TRAIN), engine))
