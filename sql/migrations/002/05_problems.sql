-- Whatever is stopped or being dropped, for `relay status --check`, `relay doctor`, metrics and the dashboard.
-- Its reporter renews a row for as long as it is true, so one that a dead process left soon lapses.
CREATE TABLE {schema}.problem (
    subject    text COLLATE "C" NOT NULL, -- a kind, and perhaps a name: "intake", "route billing"
    host       text COLLATE "C" NOT NULL, -- empty, with pid 0, where the database itself found it
    pid        integer NOT NULL,
    cause      text NOT NULL,
    fix        text NOT NULL,
    stops_host boolean NOT NULL DEFAULT false, -- that host cannot deliver, so it is not ready
    since      timestamptz NOT NULL DEFAULT now(),
    expires_at timestamptz NOT NULL,
    PRIMARY KEY (subject, host, pid)
) WITH (vacuum_truncate = off);

-- Gives the table and its index a page each, so that a full disk can be reported too.
INSERT INTO {schema}.problem (subject, host, pid, cause, fix, expires_at) VALUES ('', '', 0, '', '', now());
DELETE FROM {schema}.problem;

-- A host's workers often meet the same problem. It is shown once.
CREATE VIEW {schema}.current_problem AS
SELECT DISTINCT ON (subject, host) split_part(subject, ' ', 1) AS kind, subject, cause, since, fix, nullif(host, '') AS host
FROM {schema}.problem WHERE expires_at > now() ORDER BY subject, host, since;
