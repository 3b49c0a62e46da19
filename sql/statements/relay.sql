-- What hosts and workers call. The logic is in ../functions.

-- name: describe_session
SELECT pg_backend_pid(), current_setting('default_transaction_isolation') = 'read committed',
    current_setting('max_prepared_transactions')::integer > 0;

-- name: register
SELECT {schema}.register($1::jsonb);

-- name: beat
SELECT * FROM {schema}.beat($1::text[], $2::text[], $3);

-- name: evict
SELECT * FROM {schema}.evict($1, $2::timestamptz, $3::integer[], $4::bigint[], $5,
    (SELECT (definition ->> 'max_attempts')::integer FROM {schema}.route WHERE id = $6::integer));

-- name: poll
SELECT * FROM {schema}.poll($1::integer[]);

-- name: unfinished
SELECT * FROM {schema}.unfinished($1::integer[]);

-- name: prune
SELECT {schema}.prune($1, $2, $3, $4);

-- name: prune_records
SELECT {schema}.prune_records($1, $2);

-- name: sweep_unwanted
SELECT {schema}.sweep_unwanted($1);

-- name: tidy
SELECT {schema}.tidy($1);

-- name: outbox_oid
SELECT {outbox}::regclass::oid::bigint;

-- name: ask_for_notify
-- Fails while another host has the lock, or a producer's open transaction has passed the trigger.
SELECT pg_try_advisory_lock({outbox}::regclass::oid::integer, 0);

-- name: stop_asking_for_notify
SELECT pg_advisory_unlock({outbox}::regclass::oid::integer, 0);
