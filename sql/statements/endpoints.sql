-- What relay/endpoints asks: first for workers, then for operators and applications.

-- name: endpoints_fan_out
SELECT done, at_endpoint::text, untenanted FROM {schema}.fan_out($1, $2::bigint[], $3, $4::uuid);

-- name: endpoints_look_up
SELECT id::text, url, disabled_at IS NOT NULL, coalesce(date_part('epoch', now() - failing_since), 0),
    sealed_secret, CASE WHEN previous_secret_until > now() THEN sealed_previous_secret END
FROM {schema}.endpoint WHERE id = ANY($1::uuid[]);

-- name: endpoints_first_secret
-- Whoever comes first chooses it. A worker waits for no lock, since its other endpoints would wait too.
UPDATE {schema}.endpoint SET sealed_secret = coalesce(sealed_secret, decode($2, 'hex'))
WHERE id = (SELECT id FROM {schema}.endpoint WHERE id = $1 FOR NO KEY UPDATE SKIP LOCKED)
RETURNING sealed_secret;

-- name: endpoints_give_up
UPDATE {schema}.endpoint SET disabled_at = now(), disabled_reason = $3
WHERE id = (
    SELECT id FROM {schema}.endpoint WHERE id = $1 AND url = $2 AND disabled_at IS NULL FOR NO KEY UPDATE SKIP LOCKED)
RETURNING id;

-- name: endpoints_give_up_held
-- A dead letter stops an endpoint's attempts, so no failed attempt would ever disable it.
UPDATE {schema}.endpoint SET disabled_at = now(), disabled_reason = $3 WHERE id = ANY(ARRAY(
    SELECT id FROM {schema}.endpoint e
    WHERE route = $1 AND disabled_at IS NULL AND failing_since < now() - make_interval(secs => least($2::float8, 1e10))
        AND EXISTS (
            SELECT FROM {schema}.run WHERE route = {schema}.delivery_route($1)
                AND lane = {schema}.lane_of({schema}.endpoint_key(e.id)) AND due = 'infinity')
    FOR NO KEY UPDATE SKIP LOCKED))
RETURNING id::text;

-- name: endpoints_record
SELECT {schema}.record_attempts($1::json, $2);

-- name: endpoints_list
-- Those in trouble come first.
SELECT * FROM (
    SELECT e.id, e.route, tenant, url, e.topics, description, CASE
            WHEN disabled_at IS NOT NULL THEN 'disabled'
            WHEN r.due = 'infinity' THEN 'held'
            WHEN failing_since IS NOT NULL OR r.attempts > 0 THEN 'failing'
            ELSE 'active'
        END AS state,
        coalesce(r.size - (r.due = 'infinity')::integer, 0) AS pending, r.error AS last_error,
        CASE WHEN r.due > now() THEN nullif(r.due, 'infinity') END AS next_attempt_at,
        (SELECT max(at) FROM {schema}.endpoint_attempt WHERE endpoint = e.id) AS last_attempt_at,
        failing_since, disabled_at, disabled_reason, created_at
    FROM {schema}.endpoint e LEFT JOIN {schema}.route d ON d.name = e.route || '-delivery'
        LEFT JOIN {schema}.run r ON r.route = d.id AND r.lane = {schema}.lane_of({schema}.endpoint_key(e.id))
    WHERE ($1::uuid IS NULL OR e.id = $1) AND ($2::text IS NULL OR e.route = $2) AND ($3::text IS NULL OR tenant = $3)
) listed WHERE $4::text IS NULL OR state = $4
ORDER BY state = 'active', created_at, id LIMIT $5 OFFSET $6;

-- name: endpoints_attempts
SELECT at, message_id, topic, attempt, status, seconds, error FROM {schema}.endpoint_attempt
WHERE endpoint = $1 ORDER BY at DESC;

-- name: endpoints_routes
SELECT name FROM {schema}.route WHERE {schema}.delivery_route(name) IS NOT NULL ORDER BY name;

-- name: endpoints_add
INSERT INTO {schema}.endpoint (id, route, url, tenant, topics, description, sealed_secret)
VALUES ($1, $2, $3, $4, $5, $6, $7);

-- name: endpoints_update
UPDATE {schema}.endpoint SET url = coalesce($2, url), topics = coalesce($3, topics), description = coalesce($4, description)
WHERE id = $1;

-- name: endpoints_disable
UPDATE {schema}.endpoint SET disabled_at = now(), disabled_reason = $2 WHERE id = $1 AND disabled_at IS NULL;

-- name: endpoints_enable
UPDATE {schema}.endpoint SET disabled_at = NULL WHERE id = $1;

-- name: endpoints_retry
SELECT {schema}.release_endpoint(e, retry => true, fence => false) FROM {schema}.endpoint e WHERE id = $1;

-- name: endpoints_remove
DELETE FROM {schema}.endpoint WHERE id = $1;

-- name: endpoints_secret
UPDATE {schema}.endpoint SET sealed_secret = coalesce(sealed_secret, $2) WHERE id = $1 RETURNING sealed_secret;

-- name: endpoints_rotate
UPDATE {schema}.endpoint SET sealed_secret = $2, sealed_previous_secret = CASE WHEN $3::float8 > 0 THEN sealed_secret END,
    previous_secret_until = now() + make_interval(secs => least($3, 1e10))
WHERE id = $1;

-- name: endpoints_sealed
SELECT id, sealed_secret, CASE WHEN previous_secret_until > now() THEN sealed_previous_secret END AS sealed_previous_secret
FROM {schema}.endpoint WHERE route = $1 AND ($2::uuid IS NULL OR id > $2) AND sealed_secret IS NOT NULL
ORDER BY id LIMIT $3 FOR NO KEY UPDATE;

-- name: endpoints_reseal
UPDATE {schema}.endpoint e SET sealed_secret = fresh.secret, sealed_previous_secret = fresh.previous
FROM unnest($1::uuid[], $2::bytea[], $3::bytea[]) fresh(id, secret, previous) WHERE e.id = fresh.id;

-- name: endpoints_replay_count
SELECT count(*) FROM {schema}.endpoint_history($1, $2, $3);

-- name: endpoints_replay_step
SELECT * FROM {schema}.endpoint_replay_step($1, $2, $3);
