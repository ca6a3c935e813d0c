"""What the latest episodes that went wrong have in common."""

import re
from collections import Counter

from msgspec import Struct

from lightning_rl.records import Episode, Fault, Phase, Status
from lightning_rl.store import Store, queries
from lightning_rl.text import printable

LATEST, SAMPLE = 200, 20
"""So many episodes are counted, and so many of those that failed are read for their cause."""

_EXCEPTION = re.compile(r"^[ |]*((?:\w+\.)*[A-Z]\w*(?:Error|Exception|Exit|Interrupt)\b.*)", re.MULTILINE)


class Failures(Struct, frozen=True):
    """The commonest way in which some episodes went wrong."""

    phase: Phase
    episodes: int
    failed: int  # in any way
    count: int  # in this way
    kind: str  # a fault, "outage" or "unscored"
    cause: str
    episode_id: str  # the latest with that cause


def cause_of(episode: Episode) -> str | None:
    """One line. For a crash that is the exception, which ends a traceback, and else the end of stderr."""
    lines = episode.stderr.strip().splitlines()[-200:] if episode.fault in (Fault.CRASH, Fault.NO_START) else []
    if lines:
        lines += _EXCEPTION.findall("\n".join(lines))
    elif episode.error:
        subject = "the agent " if episode.fault and not episode.has_hung_reward else ""
        first, _, rest = (subject + episode.error).partition("\n")
        lines = [first[:1].upper() + first[1:], *_EXCEPTION.findall(rest)]
    return printable(lines[-1].strip()[:300]) if lines else None


def latest(store: Store, phase: Phase, since: float) -> Failures | None:
    """Among those that began since then. Of evaluations, only the last one counts."""
    rows = queries.latest_endings(store, phase, since, LATEST)
    if phase == Phase.EVAL:
        rows = [row for row in rows if row["group_id"].split("/")[:2] == rows[0]["group_id"].split("/")[:2]]
    last_attempts = {(row["group_id"], row["member"]): row for row in reversed(rows)}
    failed = [row for row in reversed(last_attempts.values()) if row["has_error"]]
    for fault, count in Counter(row["fault"] for row in failed).most_common(1):
        ids = [row["id"] for row in failed if row["fault"] == fault][:SAMPLE]
        causes = [(episode, cause_of(episode) or "") for episode in map(store.episode, ids) if episode]
        for usual, _ in Counter(cause.partition(":")[0] for _, cause in causes).most_common(1):
            episode, cause = next(each for each in causes if each[1].partition(":")[0] == usual)
            kind = fault or ("outage" if episode.status == Status.OUTAGE else "unscored")
            return Failures(phase, len(last_attempts), len(failed), count, kind, cause, episode.id)
    return None
