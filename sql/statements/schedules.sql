-- Nothing here waits for a locked row, since heartbeats share the connection.

-- name: read_schedules
-- Vouches for the definitions that this host has, and forgets schedules that no host has had for long.
WITH vouched AS (
    UPDATE {schema}.schedule SET seen_at = now() WHERE name = ANY(ARRAY(
        SELECT name FROM {schema}.schedule
        WHERE fingerprint = $1::jsonb ->> name AND seen_at NOT BETWEEN now() - interval '1 s' AND now()
        FOR UPDATE SKIP LOCKED))
), forgotten AS (
    DELETE FROM {schema}.schedule WHERE name = ANY(ARRAY(
        SELECT name FROM {schema}.schedule
        WHERE NOT $1::jsonb ? name AND greatest(next_at, seen_at) < now() - interval '35 days'
        FOR UPDATE SKIP LOCKED))
)
SELECT now(), name, timing, fingerprint, next_at, seen_at, last_at
FROM (SELECT) always LEFT JOIN {schema}.schedule ON $1::jsonb ? name;

-- name: define_schedules
-- Adds schedules, and replaces those that are still as the host read them. Returns the names that it wrote.
WITH given AS (
    SELECT * FROM json_to_recordset($1::json) AS given (
        name text, timing text, topic text, fingerprint text, next_at timestamptz,
        old_fingerprint text, old_next_at timestamptz)
), unchanged AS (
    SELECT given.* FROM given JOIN {schema}.schedule s USING (name)
    WHERE s.fingerprint = old_fingerprint AND s.next_at = old_next_at FOR UPDATE OF s SKIP LOCKED
), replaced AS (
    UPDATE {schema}.schedule s
    SET timing = u.timing, topic = u.topic, fingerprint = u.fingerprint, next_at = u.next_at, seen_at = now()
    FROM unchanged u WHERE s.name = u.name RETURNING s.name
), added AS (
    INSERT INTO {schema}.schedule (name, timing, topic, fingerprint, next_at, seen_at)
    SELECT name, timing, topic, fingerprint, next_at, now() FROM given WHERE old_fingerprint IS NULL
    ORDER BY name ON CONFLICT DO NOTHING RETURNING name
)
SELECT name FROM replaced UNION ALL SELECT name FROM added;

-- name: fire_schedules
-- Whoever moves `next_at` on has claimed the occurrence, and enqueues its message in the same transaction.
WITH claimed AS (
    SELECT given.* FROM json_to_recordset($1::json) AS given (
        name text, fingerprint text, due_at timestamptz, next_at timestamptz,
        topic text, key text, headers text, payload text)
    JOIN {schema}.schedule s USING (name, fingerprint)
    WHERE s.next_at = due_at AND due_at <= now() FOR UPDATE OF s SKIP LOCKED
), moved_on AS (
    UPDATE {schema}.schedule s SET next_at = c.next_at, last_at = now() FROM claimed c WHERE s.name = c.name
), enqueued AS (
    INSERT INTO {schema}.outbox (topic, key, headers, payload)
    SELECT topic, key, headers::jsonb, payload::json FROM claimed ORDER BY due_at, name
)
SELECT name FROM claimed;
