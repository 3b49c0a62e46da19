-- What a worker tells and asks of a route as a whole.

-- name: route_news
WITH silent AS (
    INSERT INTO {schema}.route_failing SELECT $1::integer, now() - make_interval(secs => $6) WHERE $6::float8 IS NOT NULL
    ON CONFLICT DO NOTHING
)
UPDATE {schema}.route SET
    last_error = coalesce($2, last_error),
    last_error_at = CASE WHEN $2 IS NULL THEN last_error_at ELSE now() END,
    unreachable_since = CASE WHEN $3 THEN coalesce(unreachable_since, now()) END,
    paused = paused OR $4,
    slowed_until = greatest(slowed_until, now() + make_interval(secs => $5))
WHERE id = $1;

-- name: probe_lane
SELECT {schema}.probe_lane($1, $2);
