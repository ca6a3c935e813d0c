"""A run's records as lines of JSON, in each of the formats that `export` offers."""

import sys
from collections.abc import Callable, Iterator

import msgspec

from lightning_rl.config import Settings
from lightning_rl.gateway.tracing import otlp
from lightning_rl.gateway.tracing.spans import call_span, episode_span
from lightning_rl.learning import demonstrations
from lightning_rl.learning.credit import Credit
from lightning_rl.records import Json, Status
from lightning_rl.store import Store


def transitions(store: Store, agent: str | None, credit_method: str | None) -> Iterator[Json]:
    """A line for each call. With `credit_method`, its advantage is worked out anew."""
    weights, state, ignored = store.state.reward_weights, dict[str, Json](), 0
    changed: Json = {"credit": credit_method, "selection": [], "branches": 0}
    credit = Credit(Settings.model_validate(store.state.settings).model_copy(update=changed)) if credit_method else None
    for group in store.groups_with_details():
        counted = [episode for episode in group if episode.status != Status.INTERRUPTED and not episode.guide]
        credited = credit.assign([counted], state) if credit else None
        ignored += credited.ignored_call_rewards if credited else 0
        for episode in group:
            for call in (call for call in episode.calls if agent in (None, call.agent)):
                yield {
                    "episode_id": episode.id,
                    "task_id": episode.task_id,
                    "agent": call.agent,
                    "index": call.index,
                    "response_id": call.response_id,
                    "policy_version": call.policy_version,
                    "messages": call.messages,
                    "response": call.response,
                    "prompt_ids": call.prompt_ids,
                    "response_ids": call.response_ids,
                    "logprobs": call.logprobs,
                    "reward": episode.total(weights, call.agent, call.response_id),
                    "episode_reward": episode.total(weights, call.agent),
                    "advantage": credited.advantages.get(call.id) if credited else call.advantage,
                    "skipped": call.skipped,
                    "tools": call.tools,
                    "sampling": call.sampling,
                    "finish_reason": call.finish_reason,
                    "phase": episode.phase,
                    "step": episode.trained_step,
                    "guided": call.guided,
                    "shown": call.shown,
                }
    if ignored:
        warning = f"The credit method {credit_method!r} ignores rewards given to single calls; there are {ignored}."
        print(warning, file=sys.stderr)


def episodes(store: Store) -> Iterator[Json]:
    shown = (
        *("task_id", "group_id", "phase", "attempt", "policy_version", "status", "fault", "error", "exit_code"),
        *("answer", "reward", "stderr", "started", "ended", "parent_id", "branch_point", "diverged", "guide", "scope"),
    )
    for group in store.groups_with_details():
        for episode in group:
            counts = {"calls": len(episode.calls), "step": episode.trained_step}
            rewards = {"rewards": msgspec.to_builtins(episode.rewards)}
            yield {"episode_id": episode.id, **{name: getattr(episode, name) for name in shown}, **counts, **rewards}


def traces(store: Store) -> Iterator[Json]:
    for group in store.groups_with_details():
        for episode in group:
            calls = [call_span(call, episode) for call in episode.calls]
            yield otlp.encode([episode_span(episode), *calls, *store.spans(episode.trace_id)])


LINES: dict[str, Callable[..., Iterator[Json]]] = {
    "transitions": lambda store, agent, credit, **_: transitions(store, agent, credit),
    "episodes": lambda store, **_: episodes(store),
    "otlp": lambda store, **_: traces(store),
    "sft": lambda store, agent, min_reward, **_: demonstrations.best_calls(store, min_reward, agent),
    "dpo": lambda store, agent, **_: demonstrations.preferences(store, agent),
}
"""Each format is given the store, and by name `agent`, `credit` and `min_reward`."""
