"""The store's tables, indexes and triggers, for both databases.

They are in SQLite's words, and postgres.py lists where its own differ. A store's format is the number of migrations
that it has had: append one, and never edit one.
"""

from lightning_rl.errors import InputError

MIGRATIONS = [
    [
        "CREATE TABLE state (key TEXT PRIMARY KEY, value BLOB NOT NULL)",
        """CREATE TABLE episodes (
            seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, task_id TEXT NOT NULL, phase TEXT NOT NULL,
            group_id TEXT NOT NULL, member INTEGER NOT NULL, attempt INTEGER NOT NULL, policy_version INTEGER NOT NULL,
            seed BIGINT, status TEXT NOT NULL, fault TEXT, error TEXT, answer TEXT, exit_code INTEGER, stderr TEXT,
            turns INTEGER NOT NULL, trained_step INTEGER, key_hash TEXT, trace_id TEXT NOT NULL, span_id TEXT NOT NULL,
            started REAL NOT NULL, ended REAL, recorded INTEGER NOT NULL DEFAULT 0, last_call REAL)""",
        "CREATE INDEX episodes_by_group ON episodes (group_id)",
        "CREATE INDEX episodes_running ON episodes (phase, last_call) WHERE status = 'running'",
        "CREATE TABLE nodes (id INTEGER PRIMARY KEY, hash BLOB NOT NULL UNIQUE, parent BIGINT, data BLOB NOT NULL)",
        """CREATE TABLE calls (
            id INTEGER PRIMARY KEY AUTOINCREMENT, episode_id TEXT NOT NULL, place INTEGER NOT NULL,
            response_id TEXT NOT NULL, policy_version INTEGER, skipped TEXT, advantage REAL,
            messages BIGINT, tools BIGINT, prompt_ids BIGINT, response_ids BLOB NOT NULL, logprobs BLOB NOT NULL,
            input_tokens BIGINT NOT NULL, output_tokens BIGINT NOT NULL, cost REAL, detail BLOB NOT NULL)""",
        "CREATE UNIQUE INDEX calls_by_episode ON calls (episode_id, place)",
        "CREATE INDEX calls_by_response ON calls (response_id)",
        """CREATE TABLE rewards (
            episode_id TEXT NOT NULL, response_id TEXT NOT NULL, agent TEXT NOT NULL, name TEXT NOT NULL,
            value REAL NOT NULL, PRIMARY KEY (episode_id, response_id, agent, name)) WITHOUT ROWID""",
        # What a later call can be recognised by, when nothing names its episode.
        """CREATE TABLE marks (
            mark BLOB NOT NULL, episode_id TEXT NOT NULL, PRIMARY KEY (mark, episode_id)) WITHOUT ROWID""",
        """CREATE TABLE spans (
            trace_id TEXT NOT NULL, span_id TEXT NOT NULL, body BLOB NOT NULL, UNIQUE (trace_id, span_id))""",
        "CREATE TABLE history (seq INTEGER PRIMARY KEY, kind TEXT NOT NULL, body BLOB NOT NULL)",
        "CREATE INDEX history_by_kind ON history (kind)",
        # Running totals, so that `status` never scans the calls. The reason of a trainable call is ''.
        """CREATE TABLE tallies (
            reason TEXT PRIMARY KEY, calls BIGINT NOT NULL, input_tokens BIGINT NOT NULL DEFAULT 0,
            output_tokens BIGINT NOT NULL DEFAULT 0, cost REAL NOT NULL DEFAULT 0)""",
    ],
    [
        # Branches
        "ALTER TABLE episodes ADD parent_id TEXT",
        "ALTER TABLE episodes ADD branch_point INTEGER",
        "ALTER TABLE episodes ADD by_surprise INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE episodes ADD diverged INTEGER NOT NULL DEFAULT 0",
        "ALTER TABLE episodes ADD call_limit INTEGER",
        # Live learning. `due` is when an episode that still awaits its step was last rewarded.
        "ALTER TABLE episodes ADD due REAL",
        "CREATE INDEX episodes_due ON episodes (due) WHERE due IS NOT NULL",
        """UPDATE episodes SET due = started
        WHERE phase = 'live' AND EXISTS (SELECT 1 FROM rewards WHERE episode_id = episodes.id)""",
        "CREATE INDEX episodes_by_time ON episodes (phase, started)",
        # Judges
        "ALTER TABLE rewards ADD reason TEXT",
        "ALTER TABLE rewards ADD judge TEXT",
        """CREATE TABLE verdicts (
            key TEXT NOT NULL, episode_id TEXT NOT NULL, body BLOB NOT NULL, PRIMARY KEY (key, episode_id))""",
        "CREATE INDEX verdicts_by_episode ON verdicts (episode_id)",
        # Deletion. `uses` counts a node's children and the calls that end at it.
        "ALTER TABLE nodes ADD uses BIGINT NOT NULL DEFAULT 1",
        """UPDATE nodes SET uses = counted.uses FROM (
            SELECT node, count(*) AS uses FROM (
                SELECT parent AS node FROM nodes UNION ALL SELECT messages FROM calls
                UNION ALL SELECT tools FROM calls UNION ALL SELECT prompt_ids FROM calls) AS used
            GROUP BY node) AS counted WHERE id = counted.node""",
        "CREATE INDEX marks_by_episode ON marks (episode_id)",
    ],
    [
        # The dashboard's filters. None of these is touched when a call is stored.
        "CREATE INDEX episodes_by_task ON episodes (task_id)",
        "CREATE INDEX episodes_by_step ON episodes (trained_step) WHERE trained_step IS NOT NULL",
        "CREATE INDEX episodes_evaluated ON episodes (policy_version) WHERE phase = 'eval'",
    ],
    [
        # Spans may come before their episode, or have none, and must still be deleted and expire.
        "ALTER TABLE spans ADD episode_id TEXT",
        "ALTER TABLE spans ADD stored REAL",
        "UPDATE spans SET stored = strftime('%s')",
        "CREATE INDEX spans_by_episode ON spans (episode_id)",
        "CREATE INDEX spans_by_time ON spans (stored)",
    ],
    [
        # Episodes that wait for a worker, or that one holds
        """CREATE TABLE leases (
            seq INTEGER PRIMARY KEY, episode_id TEXT NOT NULL UNIQUE, job BLOB NOT NULL, holder TEXT,
            beats INTEGER NOT NULL DEFAULT 0, result BLOB)""",
        "CREATE INDEX leases_by_holder ON leases (holder, seq)",
        "CREATE INDEX leases_done ON leases (seq) WHERE result IS NOT NULL",
    ],
    [
        # Whether a shaping plugin gave it. Older rewards are known by the names that the built-in plugins give.
        "ALTER TABLE rewards ADD shaped INTEGER NOT NULL DEFAULT 0",
        "UPDATE rewards SET shaped = 1 WHERE name IN ('tool-errors', 'overlong')",
    ],
    [
        # Guided episodes
        "ALTER TABLE episodes ADD guide TEXT",
        "ALTER TABLE episodes ADD guidance BLOB",
    ],
    [
        # Feedback in words, and learning in the prompt. `key` is a digest of an example's agent, scope and question.
        "ALTER TABLE rewards ADD comment TEXT",
        "ALTER TABLE rewards ADD correction BLOB",
        "ALTER TABLE episodes ADD scope TEXT",
        """CREATE TABLE examples (
            id INTEGER PRIMARY KEY AUTOINCREMENT, version INTEGER NOT NULL, key TEXT NOT NULL, episode_id TEXT NOT NULL,
            task_id TEXT NOT NULL, agent TEXT NOT NULL, scope TEXT, question TEXT NOT NULL, opening TEXT NOT NULL,
            is_users INTEGER NOT NULL, turns BLOB NOT NULL, vector BLOB)""",
        "CREATE INDEX examples_by_key ON examples (key)",
        "CREATE INDEX examples_by_episode ON examples (episode_id)",
        "CREATE INDEX examples_by_version ON examples (version)",
        "CREATE INDEX episodes_imported ON episodes (seq) WHERE phase = 'imported' AND trained_step IS NULL",
    ],
    [
        # For people who read an episode: their mark, what its task wanted, and the weights that it was scored with
        "ALTER TABLE episodes ADD thumb INTEGER",
        "ALTER TABLE episodes ADD expected TEXT",
        "ALTER TABLE episodes ADD weights TEXT",
    ],
]

_COUNT = """INSERT INTO tallies VALUES (coalesce(new.skipped, ''), 1, {}) ON CONFLICT (reason) DO UPDATE SET
    calls = tallies.calls + 1, input_tokens = tallies.input_tokens + excluded.input_tokens,
    output_tokens = tallies.output_tokens + excluded.output_tokens, cost = tallies.cost + excluded.cost;"""
_UNCOUNT = "UPDATE tallies SET calls = calls - 1 WHERE reason = coalesce(old.skipped, '');"
TRIGGERS = {
    "tally_new": ("INSERT ON calls", _COUNT.format("new.input_tokens, new.output_tokens, coalesce(new.cost, 0)")),
    "tally_skip": ("UPDATE OF skipped ON calls", _UNCOUNT + _COUNT.format("0, 0, 0")),
    "tally_gone": ("DELETE ON calls", _UNCOUNT),
}
"""What each follows, and what it does for every row. They are made anew whenever a store is migrated."""


def pending(version: int) -> list[str]:
    """The statements that a store of this format still needs."""
    if version > len(MIGRATIONS):
        raise InputError(f"This run's store has format {version}, from a newer lightning-rl. Upgrade to open it.")
    return [statement for migration in MIGRATIONS[version:] for statement in migration]
