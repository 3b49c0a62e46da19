-- What relay/admin asks. The changes that must keep runs right are in ../functions.

-- name: admin_settings
SELECT set_config('jit', 'off', true), set_config('work_mem', '32MB', true),
    set_config('lock_timeout', '10s', true), set_config('timezone', 'UTC', true),
    -- Hosts wait for some of a command's locks, which one that is cut off would hold for hours.
    set_config('idle_in_transaction_session_timeout', '5s', true);

-- name: admin_clock
SELECT clock_timestamp() AS now;

-- name: routes_list
SELECT id, name, topics, ordered, CASE WHEN dead_holds_key THEN 'hold' ELSE 'skip' END AS on_dead, paused,
    ARRAY(SELECT DISTINCT host FROM {schema}.heartbeat h WHERE h.routes ? name AND expires_at > now()) AS hosts
FROM {schema}.route ORDER BY name;

-- name: routes_exists
SELECT EXISTS (SELECT FROM {schema}.route WHERE id = $1);

-- name: routes_endpoint_count
SELECT count(*) FROM {schema}.endpoint WHERE $1 IN (route, route || '-delivery');

-- name: routes_set_paused
UPDATE {schema}.route SET paused = $2, slowed_until = CASE WHEN $2 THEN slowed_until END WHERE id = $1;

-- name: routes_owed
SELECT (
    SELECT coalesce(sum(size - claimed - (due = {schema}.held())::integer), 0)::bigint FROM {schema}.run WHERE route = $1
) + (SELECT count(*) FROM {schema}.outbox WHERE only_route = $1) AS pending,
    (SELECT coalesce(sum(claimed), 0) FROM {schema}.run WHERE route = $1) AS in_flight,
    (SELECT count(*) FROM {schema}.dead_letter WHERE route = $1) AS dead,
    (SELECT count(*) FROM {schema}.run
     WHERE route = $1 AND worker IS NULL AND due > now() AND due < {schema}.held()) AS backing_off;

-- name: routes_retry_now
-- It goes on from lane $2, so that a message that fails again meanwhile is not retried again.
WITH hurried AS (
    UPDATE {schema}.run SET due = now() WHERE route = $1 AND lane = ANY(ARRAY(
        SELECT lane FROM {schema}.run
        WHERE route = $1 AND lane >= $2::bigint AND worker IS NULL AND due > now() AND due < {schema}.held()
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

-- name: topic_patterns
-- Matching once makes a bad pattern fail now, whether or not there is a message to try it on.
SELECT likes, regexes, '' ~ ANY(regexes) FROM {schema}.as_likes($1) likes, {schema}.as_regexes($1) regexes;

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
    (SELECT count(*) FROM {schema}.message WHERE lane = ANY({schema}.lanes_of($1)) AND key = $1) AS log,
    (SELECT count(*) FROM {schema}.dead_letter d
     WHERE $1 IN (key, {schema}.original_key(key, headers))
        AND NOT EXISTS (SELECT FROM {schema}.message WHERE seq = d.seq)) AS dead_letters,
    (SELECT count(*) FROM {schema}.message_group WHERE key = $1) AS thens,
    (SELECT count(*) FROM {schema}.refused WHERE key = $1) AS refused;

-- name: erase_thens
SELECT {schema}.drop_thens(ARRAY(SELECT watch FROM {schema}.message_group WHERE key = $1));

-- name: erase_outbox
SELECT {schema}.erase_outbox($1);

-- name: erase_refused
WITH gone AS (DELETE FROM {schema}.refused WHERE key = $1 RETURNING 1) SELECT count(*) FROM gone;

-- name: erase_records
SELECT {schema}.erase_jobs($1), {schema}.erase_endpoint_replies($1);

-- name: erase_step
SELECT * FROM {schema}.erase_step($1, $2, $3, $4);

-- name: erase_dead
SELECT {schema}.erase_dead($1);
