-- name: receive
SELECT {schema}.receive($1, $2::json);

-- name: source_backlog
SELECT {schema}.backlog(ARRAY(SELECT json_array_elements_text($1::json)), $2);

-- name: hold_source
-- No row if another has it. True if it was taken from a holder that never let go.
INSERT INTO {schema}.source_lease AS held VALUES ($1, $2::uuid, now() + make_interval(secs => $3))
ON CONFLICT (source) DO UPDATE SET holder = excluded.holder, expires_at = excluded.expires_at
WHERE held.holder = excluded.holder OR held.expires_at < now()
RETURNING EXISTS (SELECT FROM {schema}.source_lease WHERE source = $1 AND holder <> $2::uuid);

-- name: release_source
DELETE FROM {schema}.source_lease WHERE source = $1 AND holder = $2::uuid;

-- name: report_source
-- Where several hosts read, one that fails does not hide another that has lately been well.
INSERT INTO {schema}.source AS s (name, kind, reader, state, cause, since, waiting, lag_seconds, seen_at)
VALUES ($1, $2, $3::uuid, $4, $5, now(), $6, $7, now())
ON CONFLICT (name) DO UPDATE SET reader = excluded.reader, state = excluded.state, cause = excluded.cause,
    since = CASE WHEN s.state = excluded.state AND s.since IS NOT NULL THEN s.since ELSE now() END,
    waiting = excluded.waiting, lag_seconds = excluded.lag_seconds, seen_at = now()
WHERE excluded.state <> 'failing' OR s.state = 'failing' OR s.reader = excluded.reader
    OR (s.seen_at > now() - interval '10 s') IS NOT TRUE;

-- name: source_states
SELECT * FROM {schema}.source_states();

-- name: refused_list
SELECT position, refused_at, source, topic, key, octet_length(body) AS bytes, reason FROM {schema}.refused
WHERE ($1::text IS NULL OR source = $1) AND ($2::bigint[] IS NULL OR position = ANY($2)) ORDER BY position LIMIT $3;

-- name: refused_count
SELECT count(*), max(position) FROM {schema}.refused
WHERE ($1::text IS NULL OR source = $1) AND ($2::bigint[] IS NULL OR position = ANY($2));

-- name: refused_next
SELECT position, source, operation IS NOT NULL FROM {schema}.refused
WHERE ($1::text IS NULL OR source = $1) AND ($2::bigint[] IS NULL OR position = ANY($2))
    AND position > $3 AND position <= $4
ORDER BY position LIMIT 50 FOR UPDATE;

-- name: refused_discard
DELETE FROM {schema}.refused
WHERE ($1::text IS NULL OR source = $1) AND ($2::bigint[] IS NULL OR position = ANY($2)) AND position <= $3;

-- name: refused_retry
WITH gone AS (DELETE FROM {schema}.refused WHERE position = $1 RETURNING *)
SELECT {schema}.send_row(source, id::text, coalesce($2, topic), key, NULL, CASE WHEN NOT $3 THEN headers END, NULL, body, true)
FROM gone;

-- name: refused_again
UPDATE {schema}.refused SET reason = $2, lacked_column = false WHERE position = $1;

-- name: record_brokers
WITH wanted AS (SELECT * FROM unnest($1::text[], $2::text[]) w(name, kind)), gone AS (
    DELETE FROM {schema}.source WHERE function_name IS NULL AND name NOT IN (SELECT name FROM wanted)
)
INSERT INTO {schema}.source AS s (name, kind) SELECT * FROM wanted
ON CONFLICT (name) DO UPDATE SET kind = excluded.kind WHERE s.kind <> excluded.kind;

-- name: stream_offset
-- $3 is NULL once retention has taken the first message.
SELECT stream_offset FROM {schema}.source WHERE name = $1 AND stream = $2 AND ($3::text IS NULL OR stream_head = $3);

-- name: save_stream_offset
UPDATE {schema}.source SET stream = $2, stream_head = coalesce($3, stream_head), stream_offset = $4 WHERE name = $1;

-- name: report_source_loss
SELECT {schema}.report_problem($1, $2, $3, $4) IS NULL;
