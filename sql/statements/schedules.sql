-- Nothing here waits for a locked row, since heartbeats share the connection.

-- name: read_schedules
-- Vouches for the definitions that this host has, and forgets schedules that no host has had for long.
-- Returns this host's, and up to $2 of those that were added at run time and are due soon.
WITH mine AS (
    SELECT ARRAY(SELECT jsonb_object_keys($1::jsonb)) AS names
), vouched AS (
    UPDATE {schema}.schedule SET seen_at = now() WHERE name = ANY(ARRAY(
        SELECT name FROM {schema}.schedule
        WHERE NOT stored AND fingerprint = $1::jsonb ->> name AND seen_at NOT BETWEEN now() - interval '1.5 s' AND now()
        FOR UPDATE SKIP LOCKED))
), forgotten AS (
    DELETE FROM {schema}.schedule WHERE name = ANY(ARRAY(
        SELECT name FROM {schema}.schedule
        WHERE NOT stored AND NOT $1::jsonb ? name AND greatest(next_at, seen_at) < now() - interval '35 days'
        FOR UPDATE SKIP LOCKED))
), faults AS (
    SELECT count(*) FROM (
        SELECT {schema}.report_problem('schedule ' || name, 'it never fires: ' || fault,
            'Add it again with a valid definition, or remove it: relay schedules remove', 5)
        FROM (SELECT name, fault FROM {schema}.schedule WHERE fault IS NOT NULL ORDER BY name LIMIT 20) faulty OFFSET 0
    ) reported
)
SELECT now(), name, timing, fingerprint, next_at, seen_at, last_at, asked_at, definition
FROM faults LEFT JOIN (
    SELECT * FROM {schema}.schedule WHERE name = ANY((SELECT names FROM mine)::text[])
    UNION ALL
    (SELECT * FROM {schema}.schedule
     WHERE stored AND fault IS NULL AND least(coalesce(next_at, seen_at), asked_at) < now() + interval '1.5 s'
     ORDER BY least(coalesce(next_at, seen_at), asked_at) LIMIT $2::integer)
) chosen ON true;

-- name: plan_schedules
-- Gives each added schedule its first time, or the reason why it has none.
UPDATE {schema}.schedule s SET next_at = planned.next_at, timing = coalesce(planned.timing, s.timing), fault = planned.fault
FROM (
    SELECT given.* FROM json_to_recordset($1::json) AS given (
        name text, fingerprint text, timing text, next_at timestamptz, fault text)
    JOIN {schema}.schedule s USING (name, fingerprint)
    WHERE s.next_at IS NULL OR given.fault IS NOT NULL FOR UPDATE OF s SKIP LOCKED
) planned WHERE s.name = planned.name;

-- name: define_schedules
-- Adds schedules, and replaces those that are still as the host read them. Returns the names that it wrote.
WITH given AS (
    SELECT * FROM json_to_recordset($1::json) AS given (
        name text, timing text, topic text, fingerprint text, next_at timestamptz,
        old_fingerprint text, old_next_at timestamptz)
), unchanged AS (
    SELECT given.* FROM given JOIN {schema}.schedule s USING (name)
    WHERE s.fingerprint = old_fingerprint AND s.next_at IS NOT DISTINCT FROM old_next_at
    FOR UPDATE OF s SKIP LOCKED
), replaced AS (
    UPDATE {schema}.schedule s
    SET timing = u.timing, topic = u.topic, fingerprint = u.fingerprint, next_at = u.next_at, seen_at = now(),
        definition = NULL, fault = NULL
    FROM unchanged u WHERE s.name = u.name RETURNING s.name
), added AS (
    INSERT INTO {schema}.schedule (name, timing, topic, fingerprint, next_at, seen_at)
    SELECT name, timing, topic, fingerprint, next_at, now() FROM given WHERE old_fingerprint IS NULL
    ORDER BY name ON CONFLICT DO NOTHING RETURNING name
)
SELECT name FROM replaced UNION ALL SELECT name FROM added;

-- name: fire_schedules
-- Whoever moves `next_at` on has claimed the occurrence, and enqueues its message in the same transaction.
-- A message that the next must not overlap is a group of one.
WITH locked AS (
    SELECT given.*, s.paused, s.watch AS last_watch,
        (s.next_at = due_at AND due_at <= now()) IS TRUE AS on_time, (s.asked_at = given.asked_at) IS TRUE AS asked
    FROM json_to_recordset($1::json) AS given (
        name text, fingerprint text, due_at timestamptz, asked_at timestamptz, next_at timestamptz, overlap boolean,
        topic text, key text, headers text, payload text, priority smallint, expires_in float8)
    JOIN {schema}.schedule s USING (name, fingerprint)
    WHERE s.next_at = due_at AND due_at <= now() OR s.asked_at = given.asked_at FOR UPDATE OF s SKIP LOCKED
), claimed AS MATERIALIZED (
    SELECT locked.*, is_wanted AND NOT is_busy AS fires, on_time AND NOT paused AND is_busy AS skips,
        CASE WHEN NOT overlap THEN gen_random_uuid() END AS watch
    FROM locked, LATERAL (
        SELECT on_time AND NOT paused OR asked AS is_wanted,
            NOT overlap AND {schema}.has_open_parts(last_watch) AS is_busy) judged
), grouped AS (
    INSERT INTO {schema}.message_group (watch, size) SELECT watch, 1 FROM claimed WHERE fires AND NOT overlap
), enqueued AS (
    INSERT INTO {schema}.outbox (topic, key, headers, payload, priority, expires_at, watch)
    SELECT topic, key, headers::jsonb, payload::json, coalesce(priority, 0), now() + make_interval(secs => expires_in), watch
    FROM claimed WHERE fires ORDER BY due_at, name
)
UPDATE {schema}.schedule s SET next_at = CASE WHEN on_time THEN c.next_at ELSE s.next_at END,
    asked_at = CASE WHEN NOT (fires AND asked) THEN s.asked_at END, last_at = CASE WHEN fires THEN now() ELSE s.last_at END,
    watch = CASE WHEN fires THEN c.watch ELSE s.watch END, skipped = s.skipped + skips::integer
FROM claimed c WHERE s.name = c.name AND (on_time OR fires) RETURNING s.name, s.next_at, fires, skips;

-- name: list_schedules
SELECT name, timing, topic, CASE WHEN stored THEN 'added' ELSE 'declared' END AS origin,
    CASE WHEN fault IS NOT NULL THEN 'invalid' WHEN paused THEN 'paused'
        WHEN NOT stored AND NOT {schema}.is_declared(s) THEN 'no host' ELSE 'active' END AS state,
    next_at, last_at, skipped
FROM {schema}.schedule s ORDER BY name;
