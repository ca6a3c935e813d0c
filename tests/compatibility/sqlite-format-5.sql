BEGIN TRANSACTION;
CREATE TABLE calls (
            id INTEGER PRIMARY KEY AUTOINCREMENT, episode_id TEXT NOT NULL, place INTEGER NOT NULL,
            response_id TEXT NOT NULL, policy_version INTEGER, skipped TEXT, advantage REAL,
            messages INTEGER, tools INTEGER, prompt_ids INTEGER, response_ids BLOB NOT NULL, logprobs BLOB NOT NULL,
            input_tokens INTEGER NOT NULL, output_tokens INTEGER NOT NULL, cost REAL, detail BLOB NOT NULL);
INSERT INTO "calls" VALUES(1,'e',0,'r',NULL,NULL,NULL,1,NULL,2,X'03000000',X'000000000000E0BF',2,1,NULL,X'7B2263686F696365223A302C226167656E74223A6E756C6C2C226D6F64656C223A22222C2273616D706C696E67223A7B7D2C22636F6E73747261696E6564223A66616C73652C22726573706F6E7365223A6E756C6C2C2266696E6973685F726561736F6E223A6E756C6C2C226572726F72223A6E756C6C2C227265706C61795F6F66223A6E756C6C2C227369626C696E675F6F66223A6E756C6C2C227370616E5F6964223A2232313563316436336463376663646333222C2273746172746564223A313739383337303634322E323935323032352C22656E646564223A302E307D');
CREATE TABLE episodes (
            seq INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, task_id TEXT NOT NULL, phase TEXT NOT NULL,
            group_id TEXT NOT NULL, member INTEGER NOT NULL, attempt INTEGER NOT NULL, policy_version INTEGER NOT NULL,
            seed INTEGER, status TEXT NOT NULL, fault TEXT, error TEXT, answer TEXT, exit_code INTEGER, stderr TEXT,
            turns INTEGER NOT NULL, trained_step INTEGER, key_hash TEXT, trace_id TEXT NOT NULL, span_id TEXT NOT NULL,
            started REAL NOT NULL, ended REAL, recorded INTEGER NOT NULL DEFAULT 0, last_call REAL, parent_id TEXT, branch_point INTEGER, by_surprise INTEGER NOT NULL DEFAULT 0, diverged INTEGER NOT NULL DEFAULT 0, call_limit INTEGER, due REAL);
INSERT INTO "episodes" VALUES(1,'e','t','train','',0,0,0,NULL,'completed',NULL,NULL,NULL,NULL,'',0,NULL,NULL,'4a59db43c82f319f70faa5377af5fa13','90968a4bfcd3d932',1798370642.2948,1.79837064230018258098e+09,1,0.0,NULL,NULL,0,0,NULL,NULL);
CREATE TABLE history (seq INTEGER PRIMARY KEY, kind TEXT NOT NULL, body BLOB NOT NULL);
CREATE TABLE leases (
            seq INTEGER PRIMARY KEY, episode_id TEXT NOT NULL UNIQUE, job BLOB NOT NULL, holder TEXT,
            beats INTEGER NOT NULL DEFAULT 0, result BLOB);
CREATE TABLE marks (
            mark BLOB NOT NULL, episode_id TEXT NOT NULL, PRIMARY KEY (mark, episode_id)) WITHOUT ROWID;
CREATE TABLE nodes (id INTEGER PRIMARY KEY, hash BLOB NOT NULL UNIQUE, parent INTEGER, data BLOB NOT NULL, uses INTEGER NOT NULL DEFAULT 1);
INSERT INTO "nodes" VALUES(1,X'505FD56C5EB0B2B498EE52D675A2CBF4',NULL,X'7B22726F6C65223A2275736572222C22636F6E74656E74223A2248656C6C6F227D',1);
INSERT INTO "nodes" VALUES(2,X'C3F5AADF8ECFCDF7E6CAAEAC2626219A',NULL,X'0100000002000000',1);
CREATE TABLE rewards (
            episode_id TEXT NOT NULL, response_id TEXT NOT NULL, agent TEXT NOT NULL, name TEXT NOT NULL,
            value REAL NOT NULL, reason TEXT, judge TEXT, PRIMARY KEY (episode_id, response_id, agent, name)) WITHOUT ROWID;
INSERT INTO "rewards" VALUES('e','','','reward',1.0,NULL,NULL);
CREATE TABLE spans (
            trace_id TEXT NOT NULL, span_id TEXT NOT NULL, body BLOB NOT NULL, episode_id TEXT, stored REAL, UNIQUE (trace_id, span_id));
CREATE TABLE state (key TEXT PRIMARY KEY, value BLOB NOT NULL);
CREATE TABLE tallies (
            reason TEXT PRIMARY KEY, calls INTEGER NOT NULL, input_tokens INTEGER NOT NULL DEFAULT 0,
            output_tokens INTEGER NOT NULL DEFAULT 0, cost REAL NOT NULL DEFAULT 0);
INSERT INTO "tallies" VALUES('',1,2,1,0.0);
CREATE TABLE verdicts (
            key TEXT NOT NULL, episode_id TEXT NOT NULL, body BLOB NOT NULL, PRIMARY KEY (key, episode_id));
CREATE INDEX episodes_by_group ON episodes (group_id);
CREATE INDEX episodes_running ON episodes (phase, last_call) WHERE status = 'running';
CREATE UNIQUE INDEX calls_by_episode ON calls (episode_id, place);
CREATE INDEX calls_by_response ON calls (response_id);
CREATE INDEX history_by_kind ON history (kind);
CREATE TRIGGER tally_new AFTER INSERT ON calls BEGIN
            INSERT INTO tallies
            VALUES (coalesce(new.skipped, ''), 1, new.input_tokens, new.output_tokens, coalesce(new.cost, 0))
            ON CONFLICT DO UPDATE SET calls = calls + 1, input_tokens = input_tokens + excluded.input_tokens,
                output_tokens = output_tokens + excluded.output_tokens, cost = cost + excluded.cost;
        END;
CREATE TRIGGER tally_skip AFTER UPDATE OF skipped ON calls BEGIN
            UPDATE tallies SET calls = calls - 1 WHERE reason = coalesce(old.skipped, '');
            INSERT INTO tallies (reason, calls) VALUES (coalesce(new.skipped, ''), 1)
            ON CONFLICT DO UPDATE SET calls = calls + 1;
        END;
CREATE INDEX episodes_due ON episodes (due) WHERE due IS NOT NULL;
CREATE INDEX episodes_by_time ON episodes (phase, started);
CREATE INDEX verdicts_by_episode ON verdicts (episode_id);
CREATE INDEX marks_by_episode ON marks (episode_id);
CREATE TRIGGER tally_gone AFTER DELETE ON calls BEGIN
            UPDATE tallies SET calls = calls - 1 WHERE reason = coalesce(old.skipped, '');
        END;
CREATE INDEX episodes_by_task ON episodes (task_id);
CREATE INDEX episodes_by_step ON episodes (trained_step) WHERE trained_step IS NOT NULL;
CREATE INDEX episodes_evaluated ON episodes (policy_version) WHERE phase = 'eval';
CREATE INDEX spans_by_episode ON spans (episode_id);
CREATE INDEX spans_by_time ON spans (stored);
CREATE INDEX leases_by_holder ON leases (holder, seq);
CREATE INDEX leases_done ON leases (seq) WHERE result IS NOT NULL;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('calls',1);
COMMIT;
PRAGMA user_version = 5;
