-- name: jobs_read
SELECT * FROM {schema}.read_jobs($1, $2);

-- name: jobs_save
SELECT {schema}.save_job($1, $2, $3, $4, $5, $6);

-- name: jobs_succeed
-- The settle that follows waits for the disk, and so for this too.
SELECT set_config('synchronous_commit', 'off', true), {schema}.record_successes($1, $2, $3);

-- name: jobs_succeed_in_transaction
SELECT {schema}.record_successes($1, ARRAY[$2::bigint], $3);

-- name: jobs_cancelled
SELECT seq FROM unnest($1::bigint[]) seq WHERE {schema}.is_cancelled(seq);

-- name: jobs_prune
SELECT * FROM {schema}.prune_jobs($1, $2, $3, $4);

-- name: groups_advance
SELECT * FROM {schema}.advance_groups($1, $2);
