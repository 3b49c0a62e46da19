-- What relay/admin asks. The changes that must keep runs right are in ../functions.

-- name: admin_settings
SELECT set_config('jit', 'off', true), set_config('work_mem', '32MB', true),
    set_config('lock_timeout', '10s', true), set_config('timezone', 'UTC', true);

-- name: admin_clock
SELECT clock_timestamp() AS now;

-- name: status_routes
WITH owed AS (
    SELECT route, sum(size) AS size, sum(claimed) AS claimed,
        count(*) FILTER (WHERE due = 'infinity') AS held_keys,
        count(*) FILTER (WHERE attempts > 0 AND due < 'infinity' AND worker IS NULL) AS retrying,
        sum(size - claimed) FILTER (WHERE due <= statement_timestamp()) AS due,
        min(first_seq) FILTER (WHERE due < 'infinity') AS oldest_seq
    FROM {schema}.run GROUP BY route
)
SELECT r.name, greatest(size - claimed - held_keys, 0)::bigint AS pending, coalesce(claimed, 0) AS in_flight,
    (SELECT count(*) FROM {schema}.dead_letter WHERE route = r.id) AS dead,
    greatest((SELECT date_part('epoch', now() - created_at) FROM {schema}.message WHERE seq = oldest_seq), 0)
        AS oldest_seconds,
    paused, coalesce(due, 0)::bigint AS due, coalesce(retrying, 0) AS retrying, coalesce(held_keys, 0) AS held_keys,
    EXISTS (SELECT FROM {schema}.heartbeat h WHERE h.routes ? r.name AND expires_at > now()) AS served,
    last_error, last_error_at, unreachable_since
FROM {schema}.route r LEFT JOIN owed ON owed.route = r.id ORDER BY r.name;

-- name: status_intake
SELECT count(*) FILTER (WHERE NOT later) AS outbox, count(*) FILTER (WHERE later) AS delayed,
    greatest(date_part('epoch', now() - min(greatest(created_at, deliver_at)) FILTER (WHERE NOT later)), 0)
        AS outbox_oldest_seconds,
    (SELECT count(*) FROM {schema}.message WHERE routes = '{}') AS unrouted
FROM {schema}.outbox, LATERAL (SELECT deliver_at IS NOT NULL AND deliver_at > now() AS later) kind;

-- name: status_workers
SELECT worker AS id, host, pid, CASE WHEN expires_at <= now() THEN 'stale' ELSE state END AS state,
    ARRAY(SELECT jsonb_object_keys(routes) ORDER BY 1) AS routes, started_at,
    greatest(date_part('epoch', now() - beat_at), 0) AS silent_seconds
FROM {schema}.heartbeat ORDER BY host, pid;

-- name: routes_list
SELECT id, name, topics, ordered, CASE WHEN dead_holds_key THEN 'hold' ELSE 'skip' END AS on_dead, paused,
    ARRAY(SELECT DISTINCT host FROM {schema}.heartbeat h WHERE h.routes ? name AND expires_at > now()) AS hosts
FROM {schema}.route ORDER BY name;

-- name: routes_set_paused
UPDATE {schema}.route SET paused = $2 WHERE id = $1;

-- name: dead_count
SELECT count(*) FROM {schema}.dead_matching($1, $2, $3, $4, $5, $6, $7, $8);

-- name: dead_missing
SELECT id FROM unnest($1::uuid[]) asked(id) WHERE NOT EXISTS (SELECT FROM {schema}.dead_letter d WHERE d.id = asked.id);

-- name: dead_page
-- In the order in which a retry sends them.
SELECT d.route AS route_id, seq, d.id, (SELECT name FROM {schema}.route r WHERE r.id = d.route) AS route,
    topic, key, attempts, error, held_lane IS NOT NULL AS holds_key, died_at, created_at
FROM {schema}.dead_matching($1, $2, $3, $4, $5, $6, $7, $8) d
WHERE (d.route, seq) > ($9::integer, $10::bigint) ORDER BY d.route, seq LIMIT $11;

-- name: dead_contents
-- As many of these as fit in one reply, and at least one.
SELECT nth, headers, payload::text, payload_bytes FROM (
    SELECT nth, headers, payload, payload_bytes, sum(size) OVER (ORDER BY nth) - size AS bytes_before
    FROM unnest($1::integer[], $2::bigint[]) WITH ORDINALITY asked(route, seq, nth)
        JOIN {schema}.dead_letter USING (route, seq),
        LATERAL (SELECT coalesce(octet_length(payload::text), octet_length(payload_bytes)) AS size) weighed
) sized WHERE bytes_before < 16e6 ORDER BY nth;

-- name: dead_groups
-- Errors that differ only in ids and long numbers are one error. A status code has three digits.
SELECT (SELECT name FROM {schema}.route r WHERE r.id = route) AS route, min(error) AS error,
    sum(letters)::bigint AS count, min(first_at) AS first_at, max(last_at) AS last_at
FROM (
    SELECT route, error, count(*) AS letters, min(died_at) AS first_at, max(died_at) AS last_at
    FROM {schema}.dead_matching($1, $2, $3, $4, $5, $6, $7, $8) GROUP BY route, error
) alike
GROUP BY alike.route, regexp_replace(left(error, 200), '[0-9a-f]{8}[0-9a-f-]*|\d{4,}', '', 'g')
ORDER BY 3 DESC, 1, 2 LIMIT 100;

-- name: dead_resolve
SELECT {schema}.resolve_dead($1, $2, $3);

-- name: topic_patterns
SELECT {schema}.as_likes($1) AS likes, {schema}.as_regexes($1) AS regexes;
