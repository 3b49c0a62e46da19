-- What relay/admin asks to find messages and tell their stories. See also ../functions/operations/search.sql.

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

-- name: log_ids_like
SELECT unnest({schema}.ids_like($1, $2)) AS id;

-- name: log_search
SELECT * FROM {schema}.search_log($1, $2, $3, $4, $5, $6);

-- name: log_entries
SELECT seq, id, topic, key, {schema}.message_key(key, headers), created_at, taken_at, is_copy, {schema}.is_unrouted(routes) AS unrouted
FROM {schema}.message WHERE seq = ANY($1::bigint[]) ORDER BY seq DESC;

-- name: log_deliveries
-- What became of these messages on each route.
SELECT m.seq, r.name AS route, CASE
        WHEN d.seq IS NOT NULL THEN 'dead'
        WHEN signed = {schema}.withdrawn_from(r.id) THEN 'dropped'
        WHEN o.lane IS NULL THEN 'delivered'
        WHEN m.seq <= {schema}.end_of_first(o, o.claimed) THEN 'in_flight'
        WHEN {schema}.held() IN (o.due, lone.due) THEN 'held'
        WHEN o.attempts > 0 AND o.first_seq = m.seq THEN 'retrying'
        ELSE 'pending'
    END AS state,
    m.id, m.key, m.taken_at, m.is_copy, r.paused, {schema}.endpoint_on(r.id, m.key, m.headers) AS endpoint,
    (SELECT name FROM {schema}.route WHERE id = {schema}.delivery_route(r.name) AND {schema}.is_delivery_route(name)) AS fans_out_to,
    coalesce(d.attempts, CASE WHEN o.first_seq = m.seq THEN o.attempts END) AS attempts,
    coalesce(d.error, CASE WHEN o.first_seq = m.seq THEN o.error END) AS error, d.died_at,
    ended.how, ended.at AS ended_at,
    CASE WHEN o.due > now() THEN nullif(o.due, {schema}.held()) END AS due_at,
    CASE WHEN m.seq <= {schema}.end_of_first(o, coalesce(o.claimed, 0)) THEN o.worker END AS worker,
    (SELECT id FROM {schema}.message
     WHERE seq = coalesce(lone.seq, o.first_seq) AND o.lane < 0 AND seq < m.seq) AS behind
FROM {schema}.message m CROSS JOIN unnest(m.routes) signed
    JOIN {schema}.route r ON abs(signed) IN (r.id, {schema}.withdrawn_from(r.id))
    LEFT JOIN LATERAL (SELECT * FROM {schema}.dead_letter WHERE route = r.id AND seq = m.seq OFFSET 0) d ON true
    LEFT JOIN LATERAL (SELECT * FROM {schema}.dropped WHERE id = m.id AND route = r.id AND seq = m.seq LIMIT 1) ended ON true
    LEFT JOIN LATERAL {schema}.run_owing(signed, m.lane, m.seq) o ON true
    LEFT JOIN LATERAL {schema}.lone_before(r.id, r.epoch, o.lane, o.first_seq, 0, 0) lone ON true
WHERE m.seq = ANY($1::bigint[]) ORDER BY r.name, m.seq;

-- name: log_recent_copies
-- The copies of these messages in the newest $3 positions after $2, up to $4 of them. The search covers the
-- messages after `known_after`.
WITH span AS (SELECT greatest(max(seq) - $3, $2::bigint - 1) AS start FROM {schema}.message)
SELECT start AS known_after, ARRAY(
    SELECT seq FROM {schema}.message WHERE seq > start AND is_copy AND id = ANY($1::uuid[]) LIMIT $4) AS seqs
FROM span;

-- name: log_swept_seq
SELECT swept_seq FROM {schema}.sweep;

-- name: outbox_search
-- Newest first, from below position $6.
SELECT position, NULL::bigint AS seq, id, topic, key, {schema}.message_key(key, headers), created_at,
    NULL::timestamptz AS taken_at, only_route IS NOT NULL AS is_copy,
    (SELECT name FROM {schema}.route WHERE id = only_route) AS route,
    CASE WHEN deliver_at > now() THEN deliver_at END AS due_at
FROM (
    SELECT * FROM {schema}.outbox
    WHERE position < coalesce($6::bigint, 9223372036854775807)
        AND ($1::text IS NULL OR key = $1 OR (only_route IS NOT NULL AND {schema}.original_key(key, headers) = $1))
        AND ($2::text[] IS NULL OR {schema}.matches(topic, $2, $3))
        AND ($4::timestamptz IS NULL OR created_at >= $4) AND ($5::timestamptz IS NULL OR created_at <= $5)
    ORDER BY position DESC LIMIT $7
) found;

-- name: story_elsewhere
-- These messages' places outside the log: $2 lists those inside.
SELECT id, seq, (SELECT name FROM {schema}.route WHERE id = route) AS route, 'dead' AS state, key,
    {schema}.endpoint_on(route, key, headers) AS endpoint, attempts, error, died_at,
    NULL::timestamptz AS due_at, NULL AS how, NULL::timestamptz AS ended_at, NULL::uuid AS repeated
FROM {schema}.dead_letter WHERE id = ANY($1::uuid[]) AND seq <> ALL($2::bigint[])
UNION ALL
SELECT id, nullif(seq, 0), (SELECT name FROM {schema}.route WHERE id = route), 'dropped', NULL, NULL, NULL, NULL, NULL,
    NULL, how, at, repeats
FROM {schema}.dropped WHERE id = ANY($1::uuid[]) AND (seq <> ALL($2::bigint[]) OR route = 0)
UNION ALL
SELECT id, NULL, (SELECT name FROM {schema}.route WHERE id = only_route),
    CASE WHEN deliver_at > now() THEN 'delayed' ELSE 'in_outbox' END, key,
    {schema}.endpoint_on(only_route, key, headers), NULL, NULL, NULL,
    CASE WHEN deliver_at > now() THEN deliver_at END, NULL, NULL, NULL
FROM {schema}.outbox_rows() WHERE id = ANY($1::uuid[])
UNION ALL
SELECT id, NULL, NULL, 'after_group', key, NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL
FROM {schema}.message_group WHERE id = ANY($1::uuid[]) AND topic IS NOT NULL;

-- name: story_message
-- Of a message that was dropped before it reached the log, only the topic is left.
SELECT id, topic, {schema}.message_key(key, headers) AS key, created_at, headers,
    {schema}.payload_of(payload, payload_id)::text AS payload,
    {schema}.bytes_of(payload_bytes, payload_id) AS payload_bytes
FROM (
    SELECT id, topic, key, created_at, headers, payload, payload_bytes, payload_id FROM {schema}.message WHERE seq = $2
    UNION ALL
    SELECT id, topic, key, created_at, headers, payload, payload_bytes, NULL FROM {schema}.dead_letter WHERE id = $1
    UNION ALL
    SELECT id, topic, key, created_at, headers, payload, payload_bytes, payload_id
    FROM {schema}.outbox_rows() WHERE id = $1 AND $2 IS NULL
    UNION ALL
    SELECT id, topic, key, created_at, headers, payload, payload_bytes, NULL
    FROM {schema}.message_group WHERE id = $1 AND topic IS NOT NULL
    UNION ALL
    SELECT id, topic, NULL, NULL, NULL, NULL, NULL, NULL FROM {schema}.dropped WHERE id = $1
    LIMIT 1
) anywhere;

-- name: story_delivery_times
SELECT r.name AS route, seq, {schema}.delivered_at(r.id, seq) AS at
FROM unnest($1::text[], $2::bigint[]) asked(name, seq) JOIN {schema}.route r USING (name);

-- name: story_failures
-- A dead letter has its own copy of them, which outlasts retention.
SELECT (SELECT name FROM {schema}.route WHERE id = route) AS route, seq, number, at, host, seconds, error, traceback FROM (
    SELECT route, seq, number, at, host, seconds, error, traceback FROM {schema}.attempt WHERE id = $1
    UNION
    SELECT d.route, d.seq, number, at, host, seconds, a.error, traceback
    FROM {schema}.dead_letter d, jsonb_populate_recordset(NULL::{schema}.attempt, failures) a WHERE d.id = $1
) failed ORDER BY at;

-- name: story_jobs
SELECT route, state, progress, value::text FROM {schema}.job_outcomes($1) WHERE tracked;

-- name: story_cancel
SELECT {schema}.cancel($1);

-- name: tail_end
SELECT {schema}.stretch_end($1, 9223372036854775807, 2000);

-- name: tail_between
SELECT seq, id, topic, key, created_at, taken_at, is_copy, headers,
    {schema}.payload_of(payload, payload_id)::text AS payload,
    {schema}.bytes_of(payload_bytes, payload_id) AS payload_bytes,
    ARRAY(SELECT name FROM {schema}.route r WHERE r.id = ANY(routes) OR -r.id = ANY(routes) ORDER BY 1) AS routes
FROM {schema}.message
WHERE seq > $1 AND seq <= $2 AND ($3::integer IS NULL OR $3 = ANY(routes) OR -$3 = ANY(routes))
    AND ($4::text[] IS NULL OR {schema}.matches(topic, $4, $5)) AND ($6::text IS NULL OR key = $6)
ORDER BY seq;
