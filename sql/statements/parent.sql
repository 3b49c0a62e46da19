-- What a connection does first, and what the parent's duties call.

-- name: end_backend
SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid = $1::integer AND backend_start = $2::timestamptz;

-- name: describe_backend
SELECT pid, backend_start FROM pg_stat_get_activity(pg_backend_pid());

-- name: limit_lock_waits
-- This and the next are for a direct connection only. Behind a pooler they would reach other clients.
SELECT set_config('lock_timeout', $1, false);

-- name: watch_client
SELECT set_config('client_connection_check_interval', '500ms', false), set_config('tcp_keepalives_idle', '10', false),
    set_config('tcp_keepalives_interval', '5', false), set_config('tcp_keepalives_count', '3', false);

-- name: register_host
SELECT {schema}.register_host($1::jsonb);

-- name: review_routes
SELECT {schema}.review_routes($1::text[], $2::text[]);

-- name: look_at_problems
WITH lapsed AS (
    DELETE FROM {schema}.problem WHERE (subject, host, pid) IN (
        SELECT subject, host, pid FROM {schema}.problem WHERE expires_at < now() FOR UPDATE SKIP LOCKED)
)
SELECT EXISTS (
    SELECT FROM {schema}.problem WHERE stops_host AND host = $1 AND pid = ANY($2::integer[]) AND expires_at > now());

-- name: look_below_floors
SELECT {schema}.look_below_floors();
