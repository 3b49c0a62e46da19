-- What a host calls to keep its figures. The logic is in ../functions/maintenance/telemetry.sql.

-- name: count_runs
SELECT * FROM {schema}.count_runs($1, $2);

-- name: count_unowned
SELECT * FROM {schema}.count_unowned($1);

-- name: describe_routes
SELECT * FROM {schema}.describe_routes($1);

-- name: list_problems
SELECT kind FROM {schema}.current_problem
UNION ALL -- as in `status_schedules`
SELECT 'schedule_overdue' FROM {schema}.schedule WHERE NOT paused AND next_at < now() - interval '10 s';

-- name: count_sources
SELECT name, cause IS NOT NULL, waiting, lag_seconds, refused FROM {schema}.source_states();

-- name: count_dropped
SELECT coalesce((SELECT name FROM {schema}.route WHERE id = route), ''), how, sum(messages)::bigint
FROM {schema}.drop_count GROUP BY 1, 2;

-- name: record_traffic
SELECT {schema}.record_traffic($1::json, $2);

-- name: record_exit
SELECT {schema}.record_exit($1, $2, $3, $4, $5, $6, $7, $8::json);

-- name: record_activity
-- $1 has each worker's activity by route id.
UPDATE {schema}.heartbeat SET activity = (
    SELECT coalesce(jsonb_object_agg(r.name, doing.value), '{}')
    FROM jsonb_each($1::jsonb -> worker) doing JOIN {schema}.route r ON r.id = doing.key::integer)
WHERE $1::jsonb ? worker;
