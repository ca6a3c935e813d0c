"""The vocabulary that every part shares."""

from __future__ import annotations

import secrets
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any, TypedDict

from msgspec import Struct, field

from lightning_rl.ids import Ids
from lightning_rl.images import Image

if TYPE_CHECKING:
    from torch import Tensor

Json = dict[str, Any]

MAX_REWARD = 1e100
"""So that sums and squares of rewards stay finite."""

SHARED_ROLE = "policy"
"""The role of every agent that has no adapter of its own."""


class Phase(StrEnum):
    """What an episode was run for."""

    TRAIN = "train"
    EVAL = "eval"
    LIVE = "live"  # an agent that runs elsewhere called `serve`
    IMPORTED = "imported"  # it was logged elsewhere


class Status(StrEnum):
    """Whether an episode is under way, or how it ended."""

    RUNNING = "running"
    COMPLETED = "completed"
    FAILED = "failed"
    TIMED_OUT = "timed_out"
    OUTAGE = "outage"
    INTERRUPTED = "interrupted"


class Fault(StrEnum):
    """Why an episode failed. All but NO_START are the policy's doing, and earn the failure reward."""

    NO_START = "crash_before_any_call"
    CRASH = "crash"
    TIMEOUT = "timeout"
    CONTEXT_OVERFLOW = "context_overflow"
    TOO_MANY_CALLS = "too_many_calls"
    TOO_MUCH_OUTPUT = "too_much_output"
    OVER_LIMIT = "over_sandbox_limit"
    SLOW_REWARD = "reward_timeout"


class Skip(StrEnum):
    """Why a recorded call is not trained."""

    NO_TOKEN_IDS = "no_token_ids"
    INCOMPLETE_IDS = "incomplete_token_ids"
    BAD_LOGPROBS = "bad_logprobs"
    OUT_OF_VOCABULARY = "out_of_vocabulary"
    NOT_TEXT = "not_text"
    IMAGE_BY_URL = "image_by_url"
    IMAGES_UNSUPPORTED = "images_unsupported"
    IMAGE_MISMATCH = "image_mismatch"
    CONTEXT_OVERFLOW = "context_length_exceeded"
    REFUSED = "refused_by_engine"
    ENGINE_ERROR = "engine_error"
    HUNG_UP = "client_hung_up"
    HOSTED = "hosted_model"
    FROZEN = "frozen_agent"
    IGNORED = "ignored_agent"
    SIDE_CALL = "side_call"
    NO_REWARD = "no_reward"
    OUTAGE = "outage"
    INTERRUPTED = "interrupted"
    STALE = "stale"
    NOT_SELECTED = "not_selected"
    REPLAYED = "replayed"
    NOT_SAMPLED = "not_sampled"
    REDACTED = "redacted"
    REOPENED = "already_trained"
    LEARNER_FAILED = "learner_failed"
    REJECTED = "guidance_rejected"
    TOO_LONG = "too_long_to_train"
    IMPORTED = "imported"
    SHOWN_EXAMPLES = "shown_users_examples"


NOT_THE_POLICYS = (Skip.FROZEN, Skip.IGNORED, Skip.SIDE_CALL, Skip.HOSTED)
"""The reasons of calls that no learning agent made in its work."""


class TaskEnvironment(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What one task needs around its agent. Commands are for `sh`, and paths are absolute."""

    workspace: str | None = None  # a folder, of which the agent's workspace starts as a copy
    workdir: str | None = None  # where that must be, which only a sandbox can arrange
    image: str | None = None
    image_folder: str | None = None  # with a Dockerfile, if there is no image
    variables: dict[str, str] = {}
    network: bool = False
    memory_mb: int | None = None
    disk_mb: int | None = None
    setup: str | None = None  # runs in the workspace, before the agent
    agent_seconds: float | None = None
    verifier: str | None = None  # runs there after the agent. It gives 1 by exiting with 0, and else 0
    tests: str | None = None  # a folder, of which the verifier has a fresh copy at $TESTS
    verifier_seconds: float | None = None
    verifier_variables: dict[str, str] = {}
    writes_reward: bool = False  # in /logs/verifier, as reward.txt or reward.json, and its exit code means nothing
    solution_field: str | None = None  # the task's field, if any, that holds a shell script which solves it
    hidden: list[str] = []  # more paths that the agent must not see

    @property
    def needs_sandbox(self) -> bool:
        return bool(self.workdir or self.writes_reward)

    @property
    def secrets(self) -> list[str]:
        return [*self.hidden, *([self.tests] if self.tests else [])]


class Task(Struct, frozen=True, omit_defaults=True):
    """One row of a task file, or one task folder."""

    id: str
    fields: Json
    environment: TaskEnvironment | None = None

    @property
    def content(self) -> str:
        """The same for tasks that differ only in their id."""
        values = sorted((name, repr(value)) for name, value in self.fields.items() if name != "id")
        return repr(values or self.id) + (repr(self.environment) if self.environment else "")

    @property
    def has_verifier(self) -> bool:
        return bool(self.environment and self.environment.verifier)


class Shown(TypedDict):
    """What the gateway added to a call's prompt."""

    version: int
    agent: str  # the name under which that version knows the caller
    has_instructions: bool
    examples: list[int]  # their ids, the nearest last
    turn: int  # they came before this turn of the user's, counted from 0


class Call(Struct, kw_only=True):
    """One transition: the prompt's ids are the state, and the sampled ids the action."""

    episode_id: str
    response_id: str
    messages: list[Json]
    id: int = 0  # unique in the run; given by the store
    index: int = 0  # its place in the episode; given by the store
    choice: int = 0
    agent: str | None = None
    policy_version: int | None = None
    model: str = ""  # the name that the agent asked for
    tools: list[Json] | None = None
    sampling: Json = {}
    constrained: bool = False  # a grammar masked the distribution
    response: Json | None = None
    finish_reason: str | None = None
    prompt_ids: list[int] = []
    response_ids: list[int] = []
    logprobs: list[float] = []
    input_tokens: int = 0
    output_tokens: int = 0
    cost: float | None = None  # US dollars, for a hosted model with a known price
    skipped: str | None = None
    error: str | None = None
    advantage: float | None = None
    reward: float | None = None  # its own; filled when its episode is read whole
    guided: bool = False  # its reply is not the policy's own for this prompt, so it can only be imitated
    replay_of: str | None = None  # the `response_id` of the recorded call that answered it
    sibling_of: str | None = None  # that of the recorded call whose request it answered afresh
    shown: Shown | None = None  # `messages` are without it, and `prompt_ids` with it
    span_id: str = field(default_factory=lambda: secrets.token_hex(8))
    started: float = field(default_factory=time.time)
    ended: float = 0.0

    @property
    def request(self) -> list[Any]:
        """What a replay must ask again."""
        return [self.agent, self.model, self.messages, self.tools]

    @property
    def is_aside(self) -> bool:
        """Whether it is no part of the agent's work on its task: a side call, or an ignored caller's."""
        return self.skipped in (Skip.SIDE_CALL, Skip.IGNORED)

    @property
    def delivered(self) -> bool:
        """Whether the agent got its reply."""
        return self.response is not None and self.skipped != Skip.HUNG_UP


_PROMPT_SLOT = vars(Call)["prompt_ids"]


def _listed_prompt(call: Call) -> list[int]:
    held = _PROMPT_SLOT.__get__(call)
    return held.tolist() if isinstance(held, Ids) else held


# A stored call holds `Ids`, and whoever reads the field gets a plain list. `ids.shared_prompt` reads the slot itself.
Call._held_prompt = _PROMPT_SLOT  # type: ignore[attr-defined]
Call.prompt_ids = property(_listed_prompt, _PROMPT_SLOT.__set__)  # type: ignore[assignment]


class Reward(Struct, frozen=True):
    """A named score for an episode, for one agent's part in it, or for one call."""

    value: float
    name: str = "reward"
    response_id: str | None = None
    agent: str | None = None
    reason: str | None = None
    judge: str | None = None  # the model that gave it, if it is model-labelled
    shaped: bool = False  # a shaping plugin gave it, so it says how the episode went and not whether it was right
    comment: str | None = None  # what was wrong, in words
    correction: str | Json | None = None  # the reply that would have been right: text, or an assistant's message


class Feedback(Struct, frozen=True):
    """What a reward function returns to add words to its score. `value` is anything that it could return alone."""

    value: Any
    comment: str | None = None
    correction: str | Json | None = None


class Span(Struct, kw_only=True):
    """A piece of an episode's trace, as OpenTelemetry has it."""

    trace_id: str
    span_id: str
    parent_id: str | None
    name: str
    started: float
    ended: float
    attributes: Json = {}
    error: str | None = None


class Guidance(Struct, frozen=True):
    """How the gateway answers the learning agents of a guided episode."""

    replies: list[Json] = []  # an assistant's message for each of the first calls
    teacher: str | None = None  # the run's teacher, if it answers the other calls in the policy's place
    examples: dict[str, list[list[Json]]] = {}  # conversations to show as a hint, by agent; "" is one without a name
    instructions: dict[str, str] | None = None  # by agent: a proposal that is tried in place of the version's own


class Episode(Struct, kw_only=True):
    """One run of the agent. `calls`, `rewards` and `reward` are filled when it is read whole."""

    id: str = field(default_factory=lambda: secrets.token_hex(8))
    task_id: str
    phase: Phase
    group_id: str = ""  # episodes that are compared with each other
    member: int = 0  # its place in the group
    attempt: int = 0
    parent_id: str | None = None  # the episode that it branched from
    branch_point: int | None = None  # the parent's calls before this index were replayed
    by_surprise: bool = False  # the point was chosen because the parent's reply there was unlikely
    diverged: bool = False  # its requests left the record too early, so it is no sibling of its parent
    call_limit: int | None = None  # set by a schedule: it is cut off there, and scored as it stands
    guide: str | None = None  # the source of its guidance, if it is not the policy's own attempt
    guidance: Guidance | None = None  # kept only while it runs
    scope: str | None = None  # of live traffic: its examples reach only calls that name the same
    policy_version: int = 0
    seed: int | None = None
    status: Status = Status.RUNNING
    fault: Fault | None = None
    error: str | None = None
    answer: str | None = None
    exit_code: int | None = None
    stderr: str = ""
    turns: int = 0  # requests that were answered
    trained_step: int | None = None
    key_hash: str | None = None
    trace_id: str = field(default_factory=lambda: secrets.token_hex(16))
    span_id: str = field(default_factory=lambda: secrets.token_hex(8))
    started: float = field(default_factory=time.time)
    ended: float | None = None
    calls: list[Call] = []
    rewards: list[Reward] = []
    reward: float | None = None

    @property
    def has_hung_reward(self) -> bool:
        """It is unscored, until its batch shows that the answer was to blame and not the reward."""
        return self.fault == Fault.SLOW_REWARD and self.status == Status.COMPLETED

    @property
    def has_failed(self) -> bool:
        """Whether it earns the failure reward."""
        return self.fault not in (None, Fault.NO_START) and not self.has_hung_reward

    def score(self, weights: Mapping[str, float], with_calls: bool = False) -> float | None:
        """The episode's reward: the weighted sum of its team's and its agents' rewards. None if it has none.

        Live traffic is often rated reply by reply, so there the rewards of single calls count too.
        """
        counted = [reward for reward in self.rewards if with_calls or not reward.response_id]
        return sum(reward.value * weights.get(reward.name, 1.0) for reward in counted) if counted else None

    def total(
        self, weights: Mapping[str, float], agent: str | None = None, response_id: str | None = None
    ) -> float | None:
        """What credit sees: the part of the rewards that concerns one agent, or one call. None if there is none."""
        values = [
            reward.value * weights.get(reward.name, 1.0)
            for reward in self.rewards
            if reward.response_id == response_id and reward.agent in (None, agent)
        ]
        return sum(values) if values else None


class Result(Struct, kw_only=True):
    """How an episode's agent ended."""

    status: Status
    fault: Fault | None = None
    error: str | None = None
    answer: str | None = None
    exit_code: int | None = None
    stderr: str = ""
    rewards: list[Reward] | None = None  # those of the reward functions, if they ran beside the agent
    verified: list[Reward] = []  # those of its task's verifier


class Batch(Struct):
    """Scored episodes with their trainable calls, grouped by task."""

    groups: list[list[Episode]]
    tasks: dict[str, Json] = {}  # their fields by id, under `train`
    wants_more: bool = False  # set by a selection: run another round of groups, and ask again with them all
    recalled: dict[str, float] = {}  # set by a selection: earlier steps' episodes to train again, with advantages

    @property
    def episodes(self) -> Iterator[Episode]:
        return (episode for group in self.groups for episode in group)

    @staticmethod
    def totals(group: list[Episode]) -> list[float]:
        """Each episode's reward with its calls' own, where the credit method uses those."""
        return [(episode.reward or 0.0) + sum(call.reward or 0.0 for call in episode.calls) for episode in group]

    @staticmethod
    def returns(group: list[Episode]) -> list[float]:
        """Each episode's reward. A batch holds no episode without one."""
        return [episode.reward for episode in group if episode.reward is not None]


class Plan(Struct, frozen=True):
    """What a group is to run."""

    task_id: str
    call_limit: int | None = None


Advantages = dict[int, float]
"""A credit method's result, by `Call.id`."""


class Sample(Struct, kw_only=True):
    """A reply in its context, and how much each of its tokens weighs in each term of the learner's loss."""

    prompt_ids: Ids
    response_ids: list[int]
    logprobs: list[float] = []  # the engine's; text that the policy did not sample has none, and can only be imitated
    imitation_weights: list[float] = []  # of each token's cross-entropy, if it is imitated
    advantage: float = 0.0
    token_advantages: list[float] = []  # each sampled token's own, which is added to the call's
    weight: float = 0.0  # each sampled token's share of the batch's policy-gradient loss
    temperature: float = 1.0
    constrained: bool = False
    fresh: bool = True  # sampled from the weights that the learner holds
    episode: int = 0
    role: str = SHARED_ROLE
    old_logprobs: list[float] | None = None  # the learner's before the step, if the step has several updates
    images: list[Image] = []  # those of the prompt, in order
    image_starts: list[int] = []  # where each begins in `prompt_ids`, which only the learner can tell

    def __post_init__(self) -> None:
        self.prompt_ids = Ids.of(self.prompt_ids)

    @property
    def length(self) -> int:
        return len(self.prompt_ids) + len(self.response_ids)

    @property
    def loss_mask(self) -> list[bool]:
        """False where a grammar left the policy no choice."""
        return [not (self.constrained and logprob == 0.0) for logprob in self.logprobs]

    @property
    def advantages(self) -> list[float]:
        own = self.token_advantages or [0.0] * len(self.logprobs)
        return [(self.advantage + added) * chosen for added, chosen in zip(own, self.loss_mask, strict=True)]

    @property
    def policy_weights(self) -> list[float]:
        return [self.weight * chosen for chosen in self.loss_mask]


class Totals(Struct, frozen=True):
    """The size of the whole batch, including the parts without signal."""

    episodes: int
    calls: int
    tokens: int


@dataclass(frozen=True)
class Tokens:
    """What a loss plugin sees: whole sampled calls from part of a batch. Each tensor has one entry per token."""

    logprobs: Tensor  # the learner's, with gradient
    old_logprobs: Tensor  # the learner's before this step
    sampler_logprobs: Tensor  # the engine's
    advantages: Tensor
    weights: Tensor  # each token's share of the update, by the setting `average`
    calls: Tensor
    episodes: Tensor
    totals: Totals
    entropy: Tensor | None = None  # of the distribution that the token came from


class Additions(Struct, frozen=True):
    """What a version adds to prompts. Its examples are those that it and its ancestors added, which the store keeps."""

    instructions: dict[str, dict[str, str]] = {}  # by the plugin that wrote them, then by agent
    examples: int = 0  # how many it had when it was made
    embedding: str | None = None  # the model by which they are found, if not by words

    @property
    def instructed_agents(self) -> set[str]:
        return {agent for by_agent in self.instructions.values() for agent in by_agent}

    def instructions_for(self, agent: str) -> str:
        return "\n\n".join(text for by_agent in self.instructions.values() if (text := by_agent.get(agent)))


class PromptChange(Struct, frozen=True):
    """What a prompt plugin makes of a batch."""

    instructions: dict[str, str] = {}  # by agent, in place of those that it wrote before
    examples: list[Episode] = []  # to add


class PolicyVersion(Struct, frozen=True):
    """Immutable. With neither adapters nor weights it has the base model. Paths are inside the run directory."""

    number: int
    adapters: dict[str, str] = {}  # by role
    weights: str | None = None
    parent: int | None = None  # what it was trained from, where that is not the version before it
    prompt: Additions | None = None

    @property
    def checkpoint(self) -> int:
        """The version whose folder has its weights: an earlier one, if only the prompt has changed since."""
        path = self.weights or next(iter(self.adapters.values()), None)
        return int(path.split("/")[1]) if path else 0

    @property
    def ancestor(self) -> int:
        """The version that it was made from. For version 0, that is -1."""
        return self.number - 1 if self.parent is None else self.parent


class Release(Struct):
    """Which version is in service. Until something has been promoted, that is the latest."""

    promoted: list[int] = []  # those not rolled back, oldest first
    since: float = 0.0  # when the last of them went into service
    fallback: int | None = None  # what a collapse would return to
    behind: float = 0.0  # how far live trials put the served version below the best
    head: int | None = None  # what the learner goes on from
    judged: int = 0  # no version up to this one becomes a candidate again
    tries: int = 0  # candidates since the last promotion
    candidate: int | None = None  # on trial with a share of the live episodes
    trial_since: float = 0.0
    looks: int = 0  # at that trial's rewards


class Serving(Struct):
    """What the trainer has made ready, and so what the gateway may use."""

    base: str = ""  # the engines' name for the base model
    version: int = 0
    candidate: int | None = None
    adapters: dict[int, dict[str, str]] = {}  # the engines' names for them, by version and role
    replicas: list[str] = []
    standby: list[str] = []  # last seen down, but they cannot answer with the wrong weights
    hold: bool = False  # weights are being replaced: calls wait
    max_context: int | None = None
    seeded: bool = True  # whether the run's calls carry seeds
