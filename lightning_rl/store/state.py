"""All that a run stores about itself, apart from its episodes: one record with typed fields."""

import zlib
from typing import Any, Generic, TypeVar

import msgspec

from lightning_rl.records import Json, Plan, PolicyVersion, Release, Serving
from lightning_rl.store.connection import Connection
from lightning_rl.store.history import BestVersion, Decision, Evaluation, Setup, Step

T = TypeVar("T")

Scores = dict[str, float | None]
"""A version's reward by task id. None where the policy made the agent fail, and absent where nothing is known."""


class Progress(msgspec.Struct):
    """Committed with each step. A position is a place in the endless order of tasks."""

    step: int = 0
    plugins: Json = {}  # each one's own state
    next_position: int = 0
    open: dict[int, int] = {}  # positions that were begun and not trained, each with its number of restarts
    plans: dict[int, Plan] = {}  # of the open positions
    scores: dict[str, list[float]] = {}  # each task's latest rewards, kept only for schedule plugins
    solved: list[bool] = []  # whether the policy's latest attempts succeeded, in a guided run
    is_failing: bool = False  # so often that whole groups of them are not worth running
    imitated: int = 0  # how much of imitation's budget is spent
    imitation_pace: float = 1.0  # falls as it is spent
    imitation_position: int = 0  # in their own order of tasks


class Conditions(msgspec.Struct):
    """A checksum of everything but the policy that is known to decide a score, and since when it has held."""

    name: str = ""
    since: float = 0.0
    setup: Setup | None = None


class Underway(msgspec.Struct):
    """How far an evaluation has come. One that was stopped stays until the next begins."""

    name: str
    process: str  # the id of the one that runs it
    policy_version: int
    tasks: int
    episodes: int
    ended: int = 0
    scored: int = 0
    reward_sum: float = 0.0


class SharedGateway(msgspec.Struct):
    """What a gateway that joins from another machine runs with."""

    settings: Json
    runs_agents: bool
    private: bool


class Work(msgspec.Struct):
    """What a worker must know of the run. Workers of any release read `settings` and `version`, in that order."""

    settings: Json
    version: str  # of lightning-rl
    several_rewards: bool
    scores_crashes: bool
    lease_seconds: float
    sources: dict[str, str]  # digests of the agent's script and the reward files
    score_unfinished: bool | None = None
    more_settings: Json = {}  # those that the first release's workers would stop at
    secrets: list[str] = []  # the paths that a sandbox hides
    watched: list[str] = []  # the files that must not change without one
    name: str = ""  # a digest of the rest


class Field(Generic[T]):
    """One value of the state. Each read gives a fresh copy from the store, so a change must be assigned to count."""

    def __init__(self, default: T, key: str = "") -> None:
        self._default, self._key = msgspec.json.encode(default), key

    def __set_name__(self, owner: type, name: str) -> None:
        self._key = self._key or name
        self._decoder = msgspec.json.Decoder(self.__orig_class__.__args__[0])  # type: ignore[attr-defined]

    def __get__(self, state: "RunState", owner: type) -> T:
        rows = state.db.execute("SELECT value FROM state WHERE key = ?", (self._key,))
        return self._decoder.decode(rows[0][0] if rows else self._default)

    def __set__(self, state: "RunState", value: T) -> None:
        put = "INSERT INTO state VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET value = excluded.value"
        state.db.execute(put, (self._key, msgspec.json.encode(value)))


class History(Generic[T]):
    """The entries of one kind, oldest first. Those that an earlier release wrote may lack later keys."""

    def __init__(self, db: Connection, kind: str, read_as: Any = Json) -> None:
        self._db, self._kind, self._read_as = db, kind, read_as

    def read(self, recent: int = 2**62) -> list[T]:
        rows = self._db.execute(
            "SELECT body FROM history WHERE kind = ? ORDER BY seq DESC LIMIT ?", (self._kind, recent)
        )
        return [msgspec.json.decode(body, type=self._read_as) for (body,) in reversed(rows)]

    def after(self, place: str) -> tuple[list[T], bool, str]:
        """The entries that came after a place, whether those are all of them, and the place at their end.

        A place has its entry's checksum, since a history may have been cleared and begun afresh.
        """
        seq = int(number) if (number := place.partition("-")[0][:18]).isdecimal() else 0
        since = "SELECT seq, body FROM history WHERE kind = ? AND seq >= ? ORDER BY seq"
        rows = self._db.execute(since, (self._kind, seq))
        if place and not (rows and _place(*rows[0]) == place):
            return self.after("")
        entries = [msgspec.json.decode(body, type=self._read_as) for _, body in rows[bool(place) :]]
        return entries, not place, _place(*rows[-1]) if rows else ""

    def latest(self) -> T | None:
        return next(iter(self.read(1)), None)

    def append(self, entry: T) -> None:
        self._db.execute("INSERT INTO history (kind, body) VALUES (?, ?)", (self._kind, msgspec.json.encode(entry)))

    def clear(self) -> None:
        self._db.execute("DELETE FROM history WHERE kind = ?", (self._kind,))


def _place(seq: int, body: bytes) -> str:
    return f"{seq}-{zlib.crc32(body):x}"


class RunState:
    """What the parts and processes of a run tell each other, and what a resumed run goes on from."""

    # What the run is
    run_id = Field[str]("")
    directory_id = Field[str | None](None, "directory")  # of the run directory that owns a shared database
    settings = Field[Json]({})
    training = Field[Json | None](None)  # what else `train` must keep the same to resume
    conditions = Field[Conditions](Conditions())
    model_files = Field[dict[str, tuple[int, int, str]]]({})  # by name: size, time of change and checksum
    template_checksum = Field[str | None](None)

    # How far it has come
    progress = Field[Progress | None](None)  # None until something has been trained or held out
    learnt_live = Field[bool](False)
    learning_failures = Field[int](0)
    dropping = Field[dict[str, int] | None](None)  # why a long row of live episodes could not be used
    evaluating = Field[Underway | None](None)
    watched = Field[float](0.0)  # when a page last asked the run's own dashboard how it stands

    # Its versions
    release = Field[Release](Release())
    serving = Field[Serving](Serving())
    teacher = Field[Serving](Serving())  # its engine, if it has one
    best_version = Field[BestVersion | None](None, "best")
    # By the name of the conditions, then by version. Under its own name, older stores hold failures as plain scores.
    held_out_scores = Field[dict[str, dict[int, Scores]]]({}, "task_scores")
    follower = Field[str]("")  # the id of the `serve` process that carries out changes to `release`

    # Its gateways and workers
    control_key = Field[str]("")  # the digest of the key to the gateways' control routes
    gateway = Field[SharedGateway | None](None)
    joined_gateways = Field[dict[str, str]]({}, "joined")  # their ids, by URL
    work = Field[Work | None](None)
    agents_by_prompt = Field[dict[str, str | None]]({})

    def __init__(self, db: Connection) -> None:
        self.db = db
        self.versions = History[PolicyVersion](db, "version", PolicyVersion)
        self.steps = History[Step](db, "step")
        self.evaluations = History[Evaluation](db, "eval")
        self.other_evaluations = History[Evaluation](db, "other eval")  # by `eval`, once the run had begun to learn
        self.decisions = History[Decision](db, "decision")

    @property
    def latest_version(self) -> int:
        return version.number if (version := self.versions.latest()) else 0

    @property
    def promoted(self) -> list[int]:
        """The last of them is in service. Until something has been promoted, that is the latest version."""
        return self.release.promoted or [self.latest_version]

    @property
    def reward_weights(self) -> dict[str, float]:
        return self.settings.get("reward_weights", {})

    def task_file(self, evaluation: str) -> str | None:
        """The file whose tasks an `eval` ran, which `replay` needs since ids repeat from file to file."""
        return _task_file(evaluation).__get__(self, RunState)

    def note_task_file(self, evaluation: str, file: str | None) -> None:
        _task_file(evaluation).__set__(self, file)


def _task_file(evaluation: str) -> Field[str | None]:
    field = Field[str | None](None)
    field.__set_name__(RunState, f"tasks of {evaluation}")
    return field
