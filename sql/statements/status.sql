-- What relay/admin asks for the state of the whole relay. Rates are over the last 20 to 30 seconds.

-- name: status_patience
-- Whoever asks for the status would rather hear of a lock than wait for it.
SELECT set_config('lock_timeout', $1, true);

-- name: status_blocked
SELECT r.name, coalesce(sum(size) FILTER (WHERE is_held), 0)::bigint AS held,
    coalesce(sum(size) FILTER (WHERE due <= now()), 0)::bigint AS due,
    coalesce(array_agg(lane # route) FILTER (WHERE is_held), '{}') AS held_runs
FROM {schema}.blocked_keys(10000) JOIN {schema}.route r ON r.id = route GROUP BY r.name;

-- name: status_routes
-- $1 has the `held_runs` of the statement above. As a constant, it lets the runs be counted in parallel.
WITH by_tenant AS (
    SELECT route, tenant, sum(size) AS size, sum(claimed) AS claimed,
        count(*) FILTER (WHERE due = {schema}.held()) AS held_keys, sum(size - 1) FILTER (WHERE due = {schema}.held()) AS held,
        count(*) FILTER (WHERE attempts > 0 AND due < {schema}.held() AND worker IS NULL) AS retrying,
        sum(size - claimed) FILTER (WHERE due <= (SELECT statement_timestamp())) AS due,
        min(first_seq) FILTER (WHERE due < {schema}.held() AND (lane # route = ANY($1::bigint[])) IS FALSE) AS oldest_seq,
        min(first_seq) FILTER (
            WHERE due < {schema}.held() AND (lane # route = ANY($1::bigint[])) IS FALSE AND (attempts > 0 OR size > claimed AND (
                due <= (SELECT statement_timestamp()) -- a snooze is the handler's own choice
                OR route = ANY(ARRAY(SELECT id FROM {schema}.route WHERE slowed_until > now()))))
        ) AS waiting_seq
    FROM {schema}.run GROUP BY route, tenant
), owed AS (
    SELECT route, sum(size) AS size, sum(claimed)::bigint AS claimed, sum(held_keys)::bigint AS held_keys,
        sum(CASE WHEN is_parked THEN size - claimed - held_keys ELSE held END) AS held,
        (sum(retrying) FILTER (WHERE NOT is_parked))::bigint AS retrying, sum(due) FILTER (WHERE NOT is_parked) AS due,
        min(oldest_seq) FILTER (WHERE NOT is_parked) AS oldest_seq, min(waiting_seq) FILTER (WHERE NOT is_parked) AS waiting_seq
    FROM by_tenant, LATERAL (SELECT (route, tenant) IN (SELECT * FROM {schema}.parked_tenant) AS is_parked) hold
    GROUP BY route
), lately AS (
    SELECT route, sum(taken) / seconds AS rate_in, sum(delivered) / seconds AS rate_out, sum(failed) / seconds AS rate_failed
    FROM {schema}.rates_start() start, date_part('epoch', now() - start) seconds, {schema}.traffic
    WHERE at >= start GROUP BY route, seconds
)
SELECT r.name, greatest(size - claimed - held_keys, 0)::bigint AS pending, coalesce(claimed, 0) AS in_flight,
    (SELECT count(*) FROM {schema}.dead_letter WHERE route = r.id) AS dead,
    {schema}.seconds_waited(oldest_seq) AS oldest_seconds, {schema}.seconds_waited(waiting_seq) AS waiting_seconds,
    paused, coalesce(due, 0)::bigint AS due, coalesce(retrying, 0) AS retrying,
    coalesce(held, 0)::bigint AS held, coalesce(held_keys, 0) AS held_keys,
    EXISTS (SELECT FROM {schema}.heartbeat h WHERE h.routes ? r.name AND expires_at > now()) AS served,
    coalesce(rate_in, 0) AS rate_in, coalesce(rate_out, 0) AS rate_out, coalesce(rate_failed, 0) AS rate_failed,
    last_error, last_error_at, unreachable_since,
    CASE WHEN oldest_seq IS NOT NULL THEN {schema}.failing_since(r.id) END AS failing_since,
    CASE WHEN slowed_until > now() THEN slowed_until END AS slowed_until,
    (SELECT max(seq) FROM {schema}.message) - caught_up_to AS history_left,
    {schema}.is_delivery_route(r.name) AS to_customers
FROM {schema}.route r LEFT JOIN owed ON owed.route = r.id LEFT JOIN lately ON lately.route = r.id
ORDER BY r.name;

-- name: status_outbox
-- A row for each route that is to get some of it, and one with no route for the whole.
WITH kinds AS MATERIALIZED (
    -- A copy keeps its original's time, which says nothing of how long it has waited.
    SELECT topic, only_route, count(*) FILTER (WHERE deliver_at > now()) AS delayed, count(*) AS messages,
        min(greatest(created_at, deliver_at)) FILTER (WHERE only_route IS NULL) AS since,
        count(*) FILTER (WHERE greatest(created_at, deliver_at) BETWEEN (SELECT {schema}.rates_start()) AND now()) AS recent
    FROM {schema}.outbox_rows() GROUP BY topic, only_route
)
SELECT route, coalesce(sum(messages - delayed), 0)::bigint AS outbox, coalesce(sum(delayed), 0)::bigint AS delayed,
    greatest(date_part('epoch', now() - min(since)), 0) AS outbox_oldest_seconds,
    coalesce(sum(recent), 0)::float8 / date_part('epoch', now() - {schema}.rates_start()) AS rate_in
FROM (
    SELECT NULL AS route, kinds.* FROM (SELECT) whole LEFT JOIN kinds ON true
    UNION ALL
    SELECT r.name, kinds.* FROM kinds JOIN {schema}.route r
        ON coalesce(r.id = only_route, {schema}.takes(topic, r.likes, r.regexes))
) shares GROUP BY route;

-- name: status_unrouted
SELECT count(*) FROM {schema}.message WHERE {schema}.is_unrouted(routes);

-- name: status_workers
SELECT worker AS id, host, pid, CASE WHEN expires_at <= now() THEN 'stale' ELSE state END AS state,
    ARRAY(SELECT jsonb_object_keys(routes) ORDER BY 1) AS routes, started_at,
    greatest(date_part('epoch', now() - beat_at), 0) AS silent_seconds, (
        SELECT coalesce(jsonb_object_agg(key, value - 'oldest_seq' || jsonb_build_object(
            'message_id', (SELECT id FROM {schema}.message WHERE seq = (value ->> 'oldest_seq')::bigint))), '{}')
        FROM jsonb_each(activity)
    ) AS activity
FROM {schema}.heartbeat ORDER BY host, pid;

-- name: status_exits
SELECT worker AS id, at, date_part('epoch', now() - at) AS seconds_ago, host, pid, cause, detail, in_hand, first_in_hand
FROM {schema}.worker_exit WHERE $1::float8 IS NULL OR (cause <> 'stopped' AND at > now() - make_interval(secs => $1))
ORDER BY at DESC;

-- name: status_reported
SELECT kind, subject, host, since, cause, fix FROM {schema}.current_problem ORDER BY since, subject, host;

-- name: status_sources
SELECT name, kind, state, since, waiting, lag_seconds, refused, cause, fix FROM {schema}.source_states() ORDER BY name;

-- name: status_dropped
SELECT (SELECT name FROM {schema}.route WHERE id = route) AS route, how, sum(messages)::bigint AS count, max(at) AS last_at
FROM {schema}.drop_count GROUP BY drop_count.route, how ORDER BY 1, 2;

-- name: status_jobs
SELECT * FROM {schema}.running_jobs($1::integer + $2::integer) OFFSET $1;

-- name: status_schedules
SELECT name, timing, topic, next_at, last_at, served, CASE
        WHEN paused THEN 'paused'
        WHEN next_at < now() - interval '10 s' THEN 'overdue'
        WHEN served THEN 'ok'
        ELSE 'no_host'
    END AS state
FROM {schema}.schedule, LATERAL (
    SELECT CASE WHEN stored THEN EXISTS (SELECT FROM {schema}.heartbeat WHERE expires_at > now())
        ELSE seen_at > now() - interval '1 minute' END AS served
) hosts ORDER BY name;

-- name: status_tenants
-- The largest backlogs first. On a route to customers, each endpoint has a backlog of its own.
SELECT tenant, route, endpoint, pending, in_flight, {schema}.seconds_waited(oldest_seq) AS oldest_seconds FROM (
    SELECT CASE WHEN e.id IS NULL THEN owed.tenant ELSE e.tenant END AS tenant, r.name AS route, e.id AS endpoint,
        pending, in_flight, oldest_seq
    FROM (
        SELECT route, tenant, sum(size - claimed - (due = {schema}.held())::integer)::bigint AS pending,
            sum(claimed) AS in_flight, min(first_seq) FILTER (WHERE due < {schema}.held()) AS oldest_seq
        FROM {schema}.run WHERE tenant <> '' AND ($1::integer IS NULL OR route = $1) GROUP BY route, tenant
    ) owed JOIN {schema}.route r ON r.id = owed.route
        LEFT JOIN {schema}.endpoint e ON e.id::text = owed.tenant AND {schema}.delivery_route(e.route) = r.id
    WHERE $2::text IS NULL OR strpos(lower(concat_ws(' ', owed.tenant, e.tenant) COLLATE "default"), lower($2)) > 0
    ORDER BY pending DESC, r.id, owed.tenant OFFSET $3 LIMIT $4
) largest;

-- name: status_traffic
-- $2 points of $1 seconds each, and the one under way if it has 10 seconds. $3 is a route, or NULL for all.
WITH span AS (
    SELECT step, date_bin(step, now(), '2000-01-01Z') - $2::integer * step AS start
    FROM make_interval(secs => $1::integer) step
), points AS (
    SELECT date_bin(step, at, start) AS at, sum(taken) AS taken, sum(delivered) AS delivered, sum(failed) AS failed,
        max(lag_seconds) AS lag_seconds
    FROM span, (
        SELECT at, route, taken::float8, delivered, failed, lag_seconds FROM {schema}.traffic
        WHERE at >= (SELECT start FROM span)
        UNION ALL
        SELECT created_at, r.id, weight, 0, 0, 0 FROM {schema}.sample_outbox(2000)
            JOIN {schema}.route r ON {schema}.takes(topic, r.likes, r.regexes)
    ) news WHERE $3::integer IS NULL OR route = $3 GROUP BY 1
)
SELECT at, coalesce(taken, 0) / seconds AS rate_in, coalesce(delivered, 0)::float8 / seconds AS rate_out,
    coalesce(failed, 0)::float8 / seconds AS rate_failed, coalesce(lag_seconds, 0) AS lag_seconds
FROM (SELECT start + nth * step AS at FROM span, generate_series(0, $2) nth) moments LEFT JOIN points USING (at),
    LATERAL (SELECT least(date_part('epoch', now() - at), $1) AS seconds) length
WHERE seconds >= 10 ORDER BY at;
