-- What relay/admin asks. The changes that must keep runs right are in ../functions.

-- name: admin_settings
SELECT set_config('jit', 'off', true), set_config('work_mem', '32MB', true),
    set_config('lock_timeout', '10s', true), set_config('timezone', 'UTC', true),
    -- Hosts wait for some of a command's locks, which one that is cut off would hold for hours.
    set_config('idle_in_transaction_session_timeout', '5s', true);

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
), lately AS (
    SELECT route, sum(taken) / seconds AS rate_in, sum(delivered) / seconds AS rate_out, sum(failed) / seconds AS rate_failed
    FROM (SELECT date_bin('10 s', now(), '2000-01-01Z') - interval '20 s' AS start) s,
        date_part('epoch', now() - start) seconds, {schema}.traffic
    WHERE at >= start GROUP BY route, seconds
)
SELECT r.name, greatest(size - claimed - held_keys, 0)::bigint AS pending, coalesce(claimed, 0) AS in_flight,
    (SELECT count(*) FROM {schema}.dead_letter WHERE route = r.id) AS dead,
    greatest((SELECT date_part('epoch', now() - taken_at) FROM {schema}.message WHERE seq = oldest_seq), 0)
        AS oldest_seconds,
    paused, coalesce(due, 0)::bigint AS due, coalesce(retrying, 0) AS retrying, coalesce(held_keys, 0) AS held_keys,
    EXISTS (SELECT FROM {schema}.heartbeat h WHERE h.routes ? r.name AND expires_at > now()) AS served,
    coalesce(rate_in, 0) AS rate_in, coalesce(rate_out, 0) AS rate_out, coalesce(rate_failed, 0) AS rate_failed,
    last_error, last_error_at, unreachable_since
FROM {schema}.route r LEFT JOIN owed ON owed.route = r.id LEFT JOIN lately ON lately.route = r.id ORDER BY r.name;

-- name: status_intake
SELECT count(*) FILTER (WHERE NOT later) AS outbox, count(*) FILTER (WHERE later) AS delayed,
    -- A copy keeps its original's time, which says nothing of how long it has waited.
    greatest(date_part('epoch',
        now() - min(greatest(created_at, deliver_at)) FILTER (WHERE NOT later AND only_route IS NULL)), 0)
        AS outbox_oldest_seconds,
    (SELECT count(*) FROM {schema}.message WHERE routes = '{}') AS unrouted
FROM {schema}.outbox_rows(), LATERAL (SELECT deliver_at IS NOT NULL AND deliver_at > now() AS later) kind;

-- name: status_workers
SELECT worker AS id, host, pid, CASE WHEN expires_at <= now() THEN 'stale' ELSE state END AS state,
    ARRAY(SELECT jsonb_object_keys(routes) ORDER BY 1) AS routes, activity, started_at,
    greatest(date_part('epoch', now() - beat_at), 0) AS silent_seconds
FROM {schema}.heartbeat ORDER BY host, pid;

-- name: routes_list
SELECT id, name, topics, ordered, CASE WHEN dead_holds_key THEN 'hold' ELSE 'skip' END AS on_dead, paused,
    ARRAY(SELECT DISTINCT host FROM {schema}.heartbeat h WHERE h.routes ? name AND expires_at > now()) AS hosts
FROM {schema}.route ORDER BY name;

-- name: routes_exists
SELECT EXISTS (SELECT FROM {schema}.route WHERE id = $1);

-- name: routes_endpoint_count
SELECT count(*) FROM {schema}.endpoint WHERE $1 IN (route, route || '-delivery');

-- name: routes_set_paused
UPDATE {schema}.route SET paused = $2 WHERE id = $1;

-- name: routes_owed
SELECT (
    SELECT coalesce(sum(size - claimed - (due = 'infinity')::integer), 0)::bigint FROM {schema}.run WHERE route = $1
) + (SELECT count(*) FROM {schema}.outbox WHERE only_route = $1) AS pending,
    (SELECT coalesce(sum(claimed), 0) FROM {schema}.run WHERE route = $1) AS in_flight,
    (SELECT count(*) FROM {schema}.dead_letter WHERE route = $1) AS dead,
    (SELECT count(*) FROM {schema}.run
     WHERE route = $1 AND worker IS NULL AND due > now() AND due < 'infinity') AS backing_off;

-- name: routes_retry_now
-- It goes on from lane $2, so that a message that fails again meanwhile is not retried again.
WITH hurried AS (
    UPDATE {schema}.run SET due = now() WHERE route = $1 AND lane = ANY(ARRAY(
        SELECT lane FROM {schema}.run
        WHERE route = $1 AND lane >= $2::bigint AND worker IS NULL AND due > now() AND due < 'infinity'
        ORDER BY lane LIMIT $3 FOR UPDATE SKIP LOCKED))
    RETURNING lane
)
SELECT count(*) AS hurried, max(lane) + 1 AS at_lane FROM hurried;

-- name: routes_rename
SELECT {schema}.rename_route($1, $2);

-- name: routes_drop_copies
SELECT {schema}.drop_copies($1);

-- name: routes_purge_short_runs
SELECT * FROM {schema}.purge_short_runs($1, $2, $3, $4);

-- name: routes_purge_step
SELECT * FROM {schema}.purge_step($1, $2, $3, $4, $5);

-- name: routes_remove_step
SELECT * FROM {schema}.remove_step($1, $2);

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
SELECT (SELECT name FROM {schema}.route r WHERE r.id = route) AS route,
    min(error COLLATE "C") AS error, max(error COLLATE "C") AS last_error,
    sum(letters)::bigint AS count, min(first_at) AS first_at, max(last_at) AS last_at
FROM (
    SELECT route, error, count(*) AS letters, min(died_at) AS first_at, max(died_at) AS last_at
    FROM {schema}.dead_matching($1, $2, $3, $4, $5, $6, $7, $8) GROUP BY route, error
) alike
GROUP BY alike.route, regexp_replace(left(error, 200), '[0-9a-f]{8}[0-9a-f-]*|\d{4,}', '', 'g')
ORDER BY count DESC, 1, 2 LIMIT 100;

-- name: dead_resolve
SELECT {schema}.resolve_dead($1, $2, $3);

-- name: topic_patterns
-- Matching once makes a bad pattern fail now, whether or not there is a message to try it on.
SELECT likes, regexes, '' ~ ANY(regexes) FROM {schema}.as_likes($1) likes, {schema}.as_regexes($1) regexes;

-- name: log_span
-- The positions of the messages taken in from $1 and before $2. Either may be NULL.
SELECT CASE WHEN $1::timestamptz IS NULL THEN 0 ELSE {schema}.seq_before($1) END AS after_seq,
    CASE WHEN $2::timestamptz IS NULL THEN (SELECT coalesce(max(seq), 0) FROM {schema}.message)
        ELSE {schema}.seq_before($2) END AS upto;

-- name: summarise_log
-- For a host's retention duty.
SELECT {schema}.summarise_log();

-- name: log_summarise_now
-- A role that may only read goes without, and reads more of the log.
SELECT CASE WHEN NOT current_setting('transaction_read_only')::boolean
    AND has_table_privilege({schema_text} || '.log_summary', 'INSERT') THEN {schema}.summarise_log(hurry => true) END;

-- name: log_seqs_of
SELECT {schema}.seqs_of($1);

-- name: log_search
SELECT * FROM {schema}.search_log($1, $2, $3, $4, $5, $6);

-- name: log_entries
SELECT seq, id, topic, key, created_at, taken_at, is_copy, routes = '{}' AS unrouted
FROM {schema}.message WHERE seq = ANY($1::bigint[]) ORDER BY seq DESC;

-- name: log_deliveries
-- What became of these messages on each route. See `withdraw` for the 2^30.
SELECT m.seq, r.name AS route, CASE
        WHEN d.seq IS NOT NULL THEN 'dead'
        WHEN signed >= 1 << 30 THEN 'dropped'
        WHEN o.lane IS NULL THEN 'delivered'
        WHEN m.seq <= {schema}.end_of_first(o, o.claimed) THEN 'in_flight'
        WHEN 'infinity' IN (o.due, lone.due) THEN 'held'
        WHEN o.attempts > 0 AND o.first_seq = m.seq THEN 'retrying'
        ELSE 'pending'
    END AS state,
    m.key, m.taken_at, m.is_copy, r.paused,
    coalesce(d.attempts, CASE WHEN o.first_seq = m.seq THEN o.attempts END) AS attempts,
    coalesce(d.error, CASE WHEN o.first_seq = m.seq THEN o.error END) AS error, d.died_at,
    CASE WHEN o.due > now() THEN nullif(o.due, 'infinity') END AS due_at,
    CASE WHEN m.seq <= {schema}.end_of_first(o, coalesce(o.claimed, 0)) THEN o.worker END AS worker,
    (SELECT id FROM {schema}.message
     WHERE seq = coalesce(lone.seq, o.first_seq) AND o.lane < 0 AND seq < m.seq) AS behind
FROM {schema}.message m CROSS JOIN unnest(m.routes) signed
    JOIN {schema}.route r ON r.id = abs(signed) % (1 << 30)
    LEFT JOIN LATERAL (SELECT * FROM {schema}.dead_letter WHERE route = r.id AND seq = m.seq OFFSET 0) d ON true
    LEFT JOIN LATERAL {schema}.run_owing(signed, m.lane, m.seq) o ON true
    LEFT JOIN LATERAL {schema}.lone_before(r.id, r.epoch, o.lane, o.first_seq, 0, 0) lone ON true
WHERE m.seq = ANY($1::bigint[]) ORDER BY r.name, m.seq;

-- name: story_elsewhere
-- A message's places outside the log: $2 lists those inside.
SELECT seq, (SELECT name FROM {schema}.route WHERE id = route) AS route, 'dead' AS state, key, attempts, error, died_at,
    NULL::timestamptz AS due_at
FROM {schema}.dead_letter WHERE id = $1 AND seq <> ALL($2::bigint[])
UNION ALL
SELECT NULL, (SELECT name FROM {schema}.route WHERE id = only_route),
    CASE WHEN deliver_at > now() THEN 'delayed' ELSE 'in_outbox' END, key, NULL, NULL, NULL,
    CASE WHEN deliver_at > now() THEN deliver_at END
FROM {schema}.outbox_rows() WHERE id = $1;

-- name: story_message
SELECT id, topic, key, created_at, headers, payload::text, payload_bytes FROM (
    SELECT id, topic, key, created_at, headers, payload, payload_bytes FROM {schema}.message WHERE seq = $2
    UNION ALL
    SELECT id, topic, key, created_at, headers, payload, payload_bytes FROM {schema}.dead_letter WHERE id = $1
    UNION ALL
    SELECT id, topic, key, created_at, headers, payload, payload_bytes FROM {schema}.outbox_rows() WHERE id = $1 AND $2 IS NULL
) anywhere LIMIT 1;

-- name: tail_end
SELECT {schema}.stretch_end($1, 9223372036854775807, 2000);

-- name: tail_between
SELECT seq, id, topic, key, created_at, taken_at, is_copy, headers, payload::text, payload_bytes,
    ARRAY(SELECT name FROM {schema}.route r WHERE r.id = ANY(routes) OR -r.id = ANY(routes) ORDER BY 1) AS routes
FROM {schema}.message
WHERE seq > $1 AND seq <= $2 AND ($3::integer IS NULL OR $3 = ANY(routes) OR -$3 = ANY(routes))
    AND ($4::text[] IS NULL OR {schema}.matches(topic, $4, $5)) AND ($6::text IS NULL OR key = $6)
ORDER BY seq;

-- name: replay_owed_from
SELECT coalesce(min(first_seq + 0), 9223372036854775807) FROM {schema}.run WHERE route = $1;

-- name: replay_count
SELECT count(*) FROM {schema}.replayable($1, $2, $3, $4, $5, $6, $7);

-- name: replay_step
SELECT * FROM {schema}.replay_step($1, $2, $3, $4, $5, $6, $7, $8);

-- name: replay_is_crowded
SELECT {schema}.is_crowded($1, $2);

-- name: replay_hold_retention
SELECT set_config('idle_in_transaction_session_timeout', '0', true),
    pg_advisory_xact_lock_shared({schema}.lock_key('prune'));

-- name: erase_count
SELECT (SELECT count(*) FROM {schema}.outbox WHERE $1 IN (key, {schema}.original_key(key, headers))) AS outbox,
    (SELECT count(*) FROM {schema}.endpoint_copies($1)) AS endpoint_copies,
    (SELECT count(*) FROM {schema}.message WHERE lane = {schema}.lane_of($1) AND key = $1) AS log,
    (SELECT count(*) FROM {schema}.dead_letter d
     WHERE $1 IN (key, {schema}.original_key(key, headers))
        AND NOT EXISTS (SELECT FROM {schema}.message WHERE seq = d.seq)) AS dead_letters,
    (SELECT count(*) FROM {schema}.refused WHERE key = $1) AS refused;

-- name: erase_outbox
WITH gone AS (DELETE FROM {schema}.outbox WHERE $1 IN (key, {schema}.original_key(key, headers)) RETURNING 1)
SELECT count(*) FROM gone;

-- name: erase_refused
WITH gone AS (DELETE FROM {schema}.refused WHERE key = $1 RETURNING 1) SELECT count(*) FROM gone;

-- name: erase_step
SELECT * FROM {schema}.erase_step($1, $2, $3, $4);

-- name: erase_dead
-- Those that have outlived their message in the log. The rest go with it.
WITH gone AS (
    DELETE FROM {schema}.dead_letter d WHERE $1 IN (key, {schema}.original_key(key, headers))
        AND NOT EXISTS (SELECT FROM {schema}.message WHERE seq = d.seq)
    RETURNING 1
)
SELECT count(*) FROM gone;

-- name: traffic_series
-- $2 points of $1 seconds each, ending with the last that is complete. $3 is a route, or NULL for all.
WITH span AS (
    SELECT step, date_bin(step, now(), '2000-01-01Z') - $2::integer * step AS start
    FROM make_interval(secs => $1::integer) step
), points AS (
    SELECT date_bin(step, at, start) AS at, sum(taken) AS taken, sum(delivered) AS delivered, sum(failed) AS failed,
        max(lag_seconds) AS lag_seconds
    FROM span, {schema}.traffic WHERE at >= start AND ($3::integer IS NULL OR route = $3) GROUP BY 1
)
SELECT at, coalesce(taken, 0)::float8 / $1 AS rate_in, coalesce(delivered, 0)::float8 / $1 AS rate_out,
    coalesce(failed, 0)::float8 / $1 AS rate_failed, coalesce(lag_seconds, 0) AS lag_seconds
FROM (SELECT start + nth * step AS at FROM span, generate_series(0, $2 - 1) nth) moments LEFT JOIN points USING (at)
ORDER BY at;

-- name: schedules_list
SELECT name, timing, topic, next_at, last_at, seen_at > now() - interval '1 minute' AS served
FROM {schema}.schedule ORDER BY name;
