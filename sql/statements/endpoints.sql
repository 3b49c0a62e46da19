-- What relay/endpoints asks: first for workers, then for the parent, then for operators and applications.

-- name: endpoints_fan_out
SELECT * FROM {schema}.fan_out($1, $2::bigint[], $3::uuid[], $4);

-- name: endpoints_look_up
SELECT id::text, url, disabled_at IS NOT NULL, has_one_key, failing_since IS NOT NULL, backoffs,
    coalesce(date_part('epoch', held_until - now()), 0), (SELECT max(seq) FROM {schema}.message),
    sealed_secret, CASE WHEN previous_secret_until > now() THEN sealed_previous_secret END, sealed_headers
FROM unnest($1::uuid[]) asked, LATERAL (SELECT * FROM {schema}.endpoint WHERE id = asked OFFSET 0) e;

-- name: endpoints_first_secrets
-- Whoever comes first chooses it. A worker waits for no lock, since its other endpoints would wait too.
UPDATE {schema}.endpoint SET sealed_secret = decode(($2::text[])[array_position($1::uuid[], id)], 'hex')
WHERE id = ANY(ARRAY(
    SELECT id FROM {schema}.endpoint WHERE id = ANY($1::uuid[]) AND sealed_secret IS NULL FOR NO KEY UPDATE SKIP LOCKED));

-- name: endpoints_report
SELECT * FROM {schema}.report_endpoints($1::json);

-- name: endpoints_record
SELECT {schema}.record_attempts($1, $2, $3, $4, $5, $6, $7, $8);

-- name: endpoints_report_problem
SELECT {schema}.report_problem($1, $2, $3);

-- name: endpoints_untended
SELECT id::text FROM (
    SELECT endpoint AS id FROM {schema}.endpoint_chore WHERE delivery = {schema}.delivery_route($1)
    UNION
    SELECT id FROM {schema}.endpoint WHERE route = $1 AND is_behind AND disabled_at IS NULL
) untended;

-- name: endpoints_tend
SELECT {schema}.tend_endpoint($1, $2);

-- name: endpoints_review
SELECT * FROM {schema}.review_endpoints($1, $2, $3, $4);

-- name: endpoints_prune
SELECT {schema}.prune_endpoints($1, $2, $3, $4)::text;

-- name: endpoints_list
-- Those in trouble come first. Backlogs are counted only for the page.
SELECT id, route, tenant, url, topics, description, state, pending, dead,
    (SELECT count(*) FROM {schema}.endpoint_missed WHERE endpoint = e.id) AS missed, unrecoverable,
    serial, max_in_flight, rate_limit, header_names, coalesce(last_error, error) AS last_error,
    CASE WHEN disabled_at IS NULL AND greatest(due, held_until) > now() AND due IS NOT NULL THEN greatest(due, held_until) END
        AS next_attempt_at,
    (SELECT max(at) FROM {schema}.endpoint_attempt WHERE endpoint = e.id) AS last_attempt_at,
    failing_since, disabled_at, disabled_reason, created_at
FROM (
    SELECT e.*, state, {schema}.delivery_route(route) AS delivery FROM {schema}.endpoint e, LATERAL (
        SELECT CASE
            WHEN disabled_at IS NOT NULL THEN 'disabled'
            WHEN {schema}.is_held(e) THEN 'held'
            WHEN failing_since IS NOT NULL THEN 'failing'
            ELSE 'active'
        END AS state) s
    WHERE ($1::uuid IS NULL OR e.id = $1) AND ($2::text IS NULL OR e.route = $2) AND ($3::text IS NULL OR tenant = $3)
        AND ($4::text IS NULL OR state = $4)
        AND ($5::text IS NULL OR starts_with(e.id::text, lower($5))
            OR strpos(lower(concat_ws(' ', tenant, substring(url FROM '^[^/]+//[^/?#]+'), description)), lower($5)) > 0)
    ORDER BY state = 'active', created_at, id LIMIT $6 OFFSET $7
) e, LATERAL (
    SELECT coalesce(sum(size - (due = 'infinity')::integer), 0)::bigint AS pending, min(nullif(due, 'infinity')) AS due,
        min(error) AS error
    FROM {schema}.endpoint_runs(delivery, e.id)
) runs, LATERAL (SELECT count(*) AS dead FROM {schema}.endpoint_dead_letters(delivery, e.id)) letters
ORDER BY state = 'active', created_at, id;

-- name: endpoints_find
SELECT id, route, disabled_at, sealed_headers FROM {schema}.endpoint WHERE id = $1 AND ($2::text IS NULL OR tenant = $2);

-- name: endpoints_attempts
SELECT at, message_id, topic, attempt, status, seconds, error, reply FROM {schema}.endpoint_attempt
WHERE endpoint = $1 AND at < coalesce($2::timestamptz, 'infinity') AND ($3::uuid IS NULL OR message_id = $3)
    AND (NOT $4 OR error IS NOT NULL)
ORDER BY at DESC LIMIT $5;

-- name: endpoints_stuck
(SELECT id AS message_id, topic, {schema}.original_key(key, headers) AS key, 'dead' AS state, attempts, error,
    NULL::timestamptz AS next_attempt_at
 FROM {schema}.endpoint_dead_letters({schema}.delivery_route($2), $1) ORDER BY seq LIMIT $3)
UNION ALL
(SELECT m.id, m.topic, {schema}.original_key(m.key, m.headers), 'retrying', attempts, error, due
 FROM (
    SELECT * FROM {schema}.endpoint_runs({schema}.delivery_route($2), $1) WHERE attempts > 0 AND due < 'infinity'
    ORDER BY first_seq LIMIT $3
 ) r JOIN {schema}.message m ON m.seq = r.first_seq WHERE NOT {schema}.is_cancelled(m.seq) ORDER BY m.seq)
LIMIT $3;

-- name: endpoints_routes
SELECT name, topics, definition -> 'allow_networks' AS allow_networks FROM {schema}.route
WHERE {schema}.is_delivery_route(name || '-delivery') ORDER BY name;

-- name: endpoints_add
INSERT INTO {schema}.endpoint (id, route, url, tenant, serial, sealed_secret) VALUES ($1, $2, $3, $4, $5, $6);

-- name: endpoints_update
-- $2 is a JSON object of the columns that change.
UPDATE {schema}.endpoint e SET (url, topics, description, serial, max_in_flight, rate_limit, sealed_headers, header_names) = (
    SELECT url, topics, description, serial, max_in_flight, rate_limit, sealed_headers, header_names
    FROM json_populate_record(e, $2::json))
WHERE id = $1;

-- name: endpoints_disable
UPDATE {schema}.endpoint SET disabled_at = now(), disabled_reason = $2 WHERE id = $1 AND disabled_at IS NULL;

-- name: endpoints_enable
WITH enabled AS (
    UPDATE {schema}.endpoint SET disabled_at = NULL, held_until = NULL WHERE id = $1 RETURNING id, route
)
INSERT INTO {schema}.endpoint_chore (endpoint, delivery, chore) SELECT id, {schema}.delivery_route(route), 'retry' FROM enabled;

-- name: endpoints_forgo_missed
DELETE FROM {schema}.endpoint_missed WHERE endpoint = $1;

-- name: endpoints_remove
DELETE FROM {schema}.endpoint WHERE id = $1;

-- name: endpoints_steer_message
SELECT {schema}.steer_endpoint_message($1, $2, $3);

-- name: endpoints_test
-- As a tenant of its own, it waits for none of the endpoint's backlog, limits or back-off.
INSERT INTO {schema}.outbox (only_route, topic, headers, payload)
SELECT {schema}.delivery_route(route), 'relay.test', jsonb_build_object('tenant', id || ':test'),
    json_build_object('test', true, 'endpoint', id)
FROM {schema}.endpoint WHERE id = $1 RETURNING id;

-- name: endpoints_secret
UPDATE {schema}.endpoint SET sealed_secret = coalesce(sealed_secret, $2) WHERE id = $1 RETURNING sealed_secret;

-- name: endpoints_rotate
UPDATE {schema}.endpoint SET sealed_secret = $2, sealed_previous_secret = CASE WHEN $3::float8 > 0 THEN sealed_secret END,
    previous_secret_until = now() + make_interval(secs => least($3, 1e10))
WHERE id = $1;

-- name: endpoints_next_sealed
-- One at a time, so that this never holds a row while it waits for another.
SELECT id, sealed_secret, CASE WHEN previous_secret_until > now() THEN sealed_previous_secret END AS sealed_previous_secret,
    sealed_headers
FROM {schema}.endpoint WHERE route || '' = $1 AND id > $2 AND num_nonnulls(sealed_secret, sealed_headers) > 0
ORDER BY id LIMIT 1 FOR NO KEY UPDATE;

-- name: endpoints_reseal
UPDATE {schema}.endpoint SET sealed_secret = $2, sealed_previous_secret = $3, sealed_headers = $4 WHERE id = $1;

-- name: endpoints_replay_count
SELECT count(*) FROM {schema}.endpoint_history($1, $2, $3);

-- name: endpoints_replay_step
SELECT * FROM {schema}.endpoint_replay_step($1, $2, $3);
