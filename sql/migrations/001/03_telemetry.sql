-- What charts, `relay status` and autoscalers read. No delivery depends on any of it.

-- Counts for the 10 seconds from `at`, summed over all hosts and kept for a day. A quiet route has no row.
CREATE TABLE {schema}.traffic (
    route       integer NOT NULL,
    at          timestamptz NOT NULL,
    taken       bigint NOT NULL DEFAULT 0, -- messages that became owed; estimated from a sample when busy
    delivered   bigint NOT NULL DEFAULT 0,
    failed      bigint NOT NULL DEFAULT 0, -- attempts
    dead        bigint NOT NULL DEFAULT 0,
    lag_seconds float8 NOT NULL DEFAULT 0, -- the highest `backlog.oldest_seconds` seen
    PRIMARY KEY (at, route)
) WITH (fillfactor = 70);

-- How much of the log `traffic.taken` covers.
CREATE TABLE {schema}.traffic_mark (
    only_row    boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    counted_seq bigint NOT NULL DEFAULT 0
);
INSERT INTO {schema}.traffic_mark DEFAULT VALUES;

-- {route name: {"in_flight": n, "oldest_seconds": s}}, for the routes that have something in flight.
ALTER TABLE {schema}.heartbeat ADD COLUMN activity jsonb NOT NULL DEFAULT '{}';

-- One row for each route, and one with no route for what is due in the outbox. `ready` is the part of
-- `pending` that more workers could help with. It calls no function of ours, so a reader needs rights
-- on nothing else.
CREATE VIEW {schema}.backlog AS
SELECT r.name AS route,
    coalesce(owed.pending, 0)::bigint AS pending,
    CASE WHEN r.paused OR r.unreachable_since IS NOT NULL THEN 0 ELSE coalesce(owed.due, 0) END::bigint AS ready,
    greatest(date_part('epoch', now() - (SELECT taken_at FROM {schema}.message WHERE seq = owed.oldest)), 0)
        AS oldest_seconds
FROM {schema}.route r LEFT JOIN (
    SELECT route,
        sum(size) - count(*) FILTER (WHERE due = 'infinity') AS pending, -- a dead letter is not pending
        sum(size) FILTER (WHERE due <= now()) AS due,
        min(first_seq) FILTER (WHERE due < 'infinity') AS oldest
    FROM {schema}.run GROUP BY route
) owed ON owed.route = r.id
UNION ALL
SELECT NULL, count(*), count(*), greatest(date_part('epoch', now() - min(since)), 0)
FROM (
    -- A copy keeps the time of its original, and has not been waiting since then.
    SELECT CASE WHEN only_route IS NULL THEN created_at END AS since
    FROM {schema}.outbox WHERE deliver_at IS NULL OR deliver_at <= created_at
    UNION ALL
    SELECT deliver_at FROM {schema}.outbox WHERE deliver_at > created_at AND deliver_at <= now()
) waiting;
