"""The entries of a run's history, as they are stored and as `status` shows them."""

from typing import Literal, NotRequired, TypedDict

from lightning_rl.records import Json


class Outcomes(TypedDict):
    """What became of some episodes."""

    reward: float | None  # the mean of those that were scored
    interval: list[float] | None
    scored: int
    episodes: int
    completed: int
    failed: int
    timed_out: int
    outages: int
    without_calls: int


class Expense(TypedDict):
    """Means over some episodes, in the model's own counts."""

    first_prompt_tokens: float
    tokens: float
    cost: float  # US dollars
    with_additions: float  # the share in which a call had instructions or examples


class Setup(TypedDict):
    """What lies behind the name of some conditions, so that people can be told how two differ."""

    settings: Json  # those that decide a score, where they are not the default
    checksums: dict[str, str]  # of the tasks, the agent and the reward


class Evaluation(Outcomes):
    """A version's result on held-out tasks."""

    step: int
    policy_version: int
    conditions: NotRequired[str]  # results can be compared only where this is the same
    per_episode: NotRequired[Expense]
    name: NotRequired[str]  # its episodes are in the groups eval/NAME/TASK
    tasks: NotRequired[int]
    seconds: NotRequired[float]
    setup: NotRequired[Setup | None]
    # Only `eval` writes these.
    model: NotRequired[str | None]
    task_file: NotRequired[str | None]
    stopped_at_max_cost: NotRequired[bool]


class CallCounts(TypedDict):
    """Every recorded call is trainable, or skipped for a named reason."""

    recorded: int
    trainable: int
    skipped: dict[str, int]


class BatchFigures(Outcomes):
    """What a step's episodes were like."""

    guided: int  # episodes that were imitated. All the other figures are of the policy's own attempts
    corrections: NotRequired[int]
    groups: int
    groups_with_signal: int
    all_low: int  # groups whose rewards were equal, and 0 or less
    all_high: int
    branches: int
    diverged: int
    calls: CallCounts
    sampled_calls: int
    cut_off: int
    reply_tokens: float | None
    entropy: float | None
    length_correlation: float | None
    tokens_sampled: int
    episode_seconds: dict[Literal["median", "longest"], float]


class PromptFigures(TypedDict):
    """What a step changed in the prompt."""

    new_examples: int
    examples: int
    has_new_instructions: bool
    is_alone: bool  # no weights are trained beside it


class ImproverFigures(TypedDict):
    """What a step cost, and whether engine and learner agreed. An improver may add more, such as `loss`."""

    tokens_flat: int  # with one row per call
    tokens_sent: int  # to the learner: the calls with signal
    tokens_packed: int  # that it computed
    logprob_gap: float | None
    drift: float | None
    gap_alarm: float
    learner_seconds: float
    prompt: NotRequired[PromptFigures]


class Step(BatchFigures, ImproverFigures):
    """One step."""

    step: int
    policy_version: int
    staleness: int
    seconds: float
    time: float


Action = Literal["candidate", "promoted", "rejected", "undecided", "rolled_back"]
Decider = Literal["gate", "user"]


class Decision(TypedDict):
    """What the gate or the user decided about a version."""

    time: float
    action: Action
    version: int
    served: int  # the one in service afterwards
    by: Decider
    reason: str


class BestVersion(TypedDict):
    """The version of a training run that did best on one half of the held-out tasks."""

    step: int
    policy_version: int
    conditions: str
    chosen_by: float  # its reward on that half
    reward: float  # on the other half
    interval: list[float] | None


class Tallies(TypedDict):
    """All that the gateways have recorded."""

    calls: CallCounts
    usage: Json  # input_tokens, output_tokens and cost


class RunStatus(Tallies):
    """One moment's view of a run."""

    step: int
    policy_version: int
    served_version: int
    steps: list[Step]
    evals: list[Evaluation]
    decisions: list[Decision]
    best: BestVersion | None
    dropping: dict[str, int] | None
