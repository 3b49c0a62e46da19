-- name: receive
SELECT {schema}.receive($1, $2::json, NULL);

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

-- name: table_has_rows
SELECT {schema}.has_rows({schema}.find_table($1));

-- name: describe_table
SELECT format('%I.%I', nspname, relname), relnamespace = {schema_text}::regnamespace,
    has_table_privilege(c.oid, 'SELECT') AND has_table_privilege(c.oid, 'DELETE')
        AND has_any_column_privilege(c.oid, 'UPDATE'),
    current_setting('track_commit_timestamp')::boolean
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE c.oid = {schema}.find_table($1) AND relkind IN ('r', 'p');

-- name: describe_columns
-- Each column's name, whether it holds bytes, and whether a sequence numbers it.
SELECT attname::text, atttypid = 'bytea'::regtype,
    attidentity <> '' OR coalesce(pg_get_expr(adbin, adrelid) LIKE 'nextval(%', false)
FROM pg_attribute LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attnum;

-- name: list_rows
-- relay/sources/table.py fills in the other names in braces, here and below. The table may have no
-- index to sort by, so one sort serves many batches. `xmin` tells a row from a later one in its place.
SELECT t.tableoid::bigint, t.ctid::text, t.xmin::text, {key}, coalesce(pg_column_size({payload}), 0)
FROM {table} t ORDER BY {order} LIMIT $1;

-- name: read_rows
SELECT listed.n::integer, {id}, {topic}, {body}, {headers}
FROM unnest($1::oid[], $2::tid[], $3::xid[]) WITH ORDINALITY listed(part, place, version, n)
JOIN {table} t ON t.ctid = listed.place AND t.tableoid = listed.part AND t.xmin = listed.version
WHERE t.ctid = ANY($2::tid[]) ORDER BY listed.n;

-- name: move_rows
-- Deletes the rows and stores their messages in one transaction. A row that is locked, or has
-- changed, holds back the later rows of its key.
WITH listed AS (
    SELECT part, place, version, lane, n::integer
    FROM unnest($3::oid[], $4::tid[], $5::xid[], $6::integer[]) WITH ORDINALITY l(part, place, version, lane, n)
), locked AS MATERIALIZED (
    SELECT listed.n FROM listed
    JOIN {table} t ON t.ctid = listed.place AND t.tableoid = listed.part AND t.xmin = listed.version
    WHERE t.ctid = ANY($4::tid[]) FOR UPDATE OF t SKIP LOCKED
), judged AS (
    SELECT *, bool_and(n IN (SELECT n FROM locked)) OVER (PARTITION BY lane ORDER BY n) AS is_free FROM listed
), deleted AS (
    DELETE FROM {table} t USING judged
    WHERE t.ctid = ANY($4::tid[]) AND t.ctid = judged.place AND t.tableoid = judged.part AND judged.is_free
    RETURNING judged.n
)
SELECT {schema}.receive($1, $2::json, moved), moved FROM (SELECT ARRAY(SELECT n FROM deleted) AS moved) d;
