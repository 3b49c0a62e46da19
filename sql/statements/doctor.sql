-- What `relay doctor` asks, beyond the status.

-- name: doctor_unrouted
SELECT topic, count(*) FROM (SELECT topic FROM {schema}.message WHERE routes = '{}' ORDER BY seq LIMIT 100000) oldest
GROUP BY topic ORDER BY 2 DESC, 1 LIMIT 5;

-- name: doctor_missing_tables
SELECT name FROM unnest($1::text[]) name WHERE to_regclass({schema_text} || '.' || quote_ident(name)) IS NULL;

-- name: doctor_locks
-- Sessions that have, or wait for, a lock on one of our tables that keeps writers out. One that waits keeps
-- them out too. Another role's session does not show its time.
SELECT l.pid, string_agg(DISTINCT format('%s.%I', {schema_text}::regnamespace, c.relname), ', ') AS tables,
    bool_and(granted) AS granted, min(concat_ws(', ', usename, nullif(application_name, ''), state)) AS about,
    max(date_part('epoch', now() - xact_start)) AS seconds
FROM pg_locks l JOIN pg_class c ON c.oid = l.relation LEFT JOIN pg_stat_activity a USING (pid)
WHERE l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
    AND c.relnamespace = {schema_text}::regnamespace AND c.relkind = 'r'
    AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock') AND locktype = 'relation'
    AND coalesce(xact_start <= clock_timestamp() - make_interval(secs => $1), true)
GROUP BY l.pid ORDER BY l.pid;

-- name: doctor_snapshots
-- What keeps vacuum from this database's dead rows. A session's query is left out: it may hold a secret.
SELECT * FROM (
    SELECT 'session' AS kind, pid::text AS name, concat_ws(', ', usename, nullif(application_name, ''), state) AS about,
        date_part('epoch', now() - xact_start) AS seconds, greatest(age(backend_xmin), age(backend_xid)) AS transactions
    FROM pg_stat_activity
    WHERE pid <> pg_backend_pid() AND backend_type IS DISTINCT FROM 'autovacuum worker' AND (
        backend_xid IS NOT NULL OR (backend_xmin IS NOT NULL AND (datname IS NULL OR datname = current_database())))
    UNION ALL
    SELECT 'prepared', gid, owner, date_part('epoch', now() - prepared), age(transaction) FROM pg_prepared_xacts
    UNION ALL
    SELECT 'slot', slot_name, slot_type, NULL, age(xmin) FROM pg_replication_slots WHERE xmin IS NOT NULL
) holders
-- Another role's sessions, and slots, do not show their times.
WHERE coalesce(seconds >= $1, transactions >= 100000) ORDER BY transactions DESC, seconds DESC LIMIT 3;

-- name: doctor_vacuum
SELECT format('%I.%I', schemaname, s.relname) AS name, n_dead_tup AS dead_rows, n_live_tup AS live_rows,
    date_part('epoch', now() - greatest(last_vacuum, last_autovacuum)) AS seconds,
    current_setting('autovacuum')::boolean AND coalesce((
        SELECT option_value::boolean FROM pg_options_to_table(reloptions) WHERE option_name = 'autovacuum_enabled'
    ), true) AS automatic
FROM pg_stat_user_tables s JOIN pg_class c ON c.oid = relid
WHERE relnamespace = {schema_text}::regnamespace AND s.relname IN ('outbox', 'run', 'message', 'large_payload') ORDER BY 1;

-- name: doctor_connections
WITH clients AS (SELECT datname, usename FROM pg_stat_activity WHERE datname IS NOT NULL AND usename IS NOT NULL)
SELECT 'max_connections' AS name, (SELECT count(*) FROM clients) AS used,
    current_setting('max_connections')::integer - current_setting('superuser_reserved_connections')::integer AS most
UNION ALL
SELECT 'the connection limit of role ' || rolname, (SELECT count(*) FROM clients WHERE usename = rolname), rolconnlimit
FROM pg_roles WHERE rolname = session_user AND rolconnlimit > 0
UNION ALL
SELECT 'the connection limit of database ' || d.datname, (SELECT count(*) FROM clients c WHERE c.datname = d.datname),
    datconnlimit
FROM pg_database d WHERE d.datname = current_database() AND datconnlimit > 0;

-- name: doctor_backend
SELECT pg_backend_pid();
