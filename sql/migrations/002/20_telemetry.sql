-- What `relay status` and the dashboard read. No delivery depends on any of it.

-- A route that has failed an attempt, and delivered nothing since.
CREATE TABLE {schema}.route_failing (
    route integer PRIMARY KEY,
    since timestamptz NOT NULL
);

-- The workers that have ended lately, on all hosts.
CREATE TABLE {schema}.worker_exit (
    worker  text COLLATE "C" PRIMARY KEY,
    at      timestamptz NOT NULL DEFAULT now(),
    host    text NOT NULL,
    pid     integer NOT NULL,
    cause   text NOT NULL, -- stopped, crashed or stuck
    detail  text NOT NULL,
    in_hand integer NOT NULL, -- how many messages it had started
    first_in_hand jsonb NOT NULL -- a few of them, as [{"route": name, "id": message id}]
);

-- It held hashes of whole ids, and now holds their first digits. The hosts fill it again.
TRUNCATE {schema}.log_summary;

-- A tenant that is held until further notice, as a disabled endpoint is. More workers would not help it.
CREATE VIEW {schema}.parked_tenant AS SELECT route, tenant FROM {schema}.tenant_limit WHERE held_until = 'infinity';

-- As in version 1, but a parked tenant is not ready, and an age counts the wait in the outbox.
CREATE OR REPLACE VIEW {schema}.backlog AS
SELECT r.name AS route,
    coalesce(owed.pending, 0)::bigint AS pending,
    CASE WHEN r.paused OR r.unreachable_since IS NOT NULL THEN 0 ELSE coalesce(owed.due, 0) END::bigint AS ready,
    greatest(date_part('epoch', now() - (
        SELECT CASE WHEN is_copy THEN taken_at ELSE least(taken_at, greatest(created_at, deliver_at)) END
        FROM {schema}.message WHERE seq = owed.oldest)), 0) AS oldest_seconds
FROM {schema}.route r LEFT JOIN (
    SELECT route,
        sum(size) - count(*) FILTER (WHERE due = 'infinity') AS pending, -- a dead letter is not pending
        sum(size) FILTER (WHERE due <= now() AND NOT is_parked) AS due,
        min(first_seq) FILTER (WHERE due < 'infinity' AND NOT is_parked) AS oldest
    FROM {schema}.run,
        LATERAL (SELECT tenant <> '' AND (route, tenant) IN (SELECT * FROM {schema}.parked_tenant) AS is_parked) hold
    GROUP BY route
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
