-- relay/sources/capture fills in the further names in braces.

-- name: describe_table
-- Goes by this session's search path.
SELECT c.oid, format('%I.%I', nspname, relname), relowner::regrole::text, relnamespace = {schema_text}::regnamespace,
    ARRAY(SELECT right_to FROM unnest('{SELECT,UPDATE,DELETE,TRIGGER}'::text[]) right_to WHERE has_table_privilege(c.oid, right_to)),
    row_security_active(c.oid), {schema}.primary_key(c.oid),
    (SELECT min(conrelid::regclass::text) FROM pg_constraint WHERE confrelid = c.oid),
    current_setting('track_commit_timestamp')::boolean, quote_ident(current_user), {schema}.heir_of(c.oid)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p') AND relname IN ($2::text::name, lower($2)::name)
    AND CASE WHEN $1::text IS NULL THEN pg_table_is_visible(c.oid) ELSE nspname IN ($1::name, lower($1)::name) END
ORDER BY relname = $2 DESC, nspname = $1 DESC LIMIT 1;

-- name: describe_columns
-- Each column's name, how it would become a payload, and whether a sequence numbers it.
SELECT attname::text, {schema}.payload_form(atttypid),
    attidentity <> '' OR coalesce(pg_get_expr(adbin, adrelid) LIKE 'nextval(%', false)
FROM pg_attribute LEFT JOIN pg_attrdef ON adrelid = attrelid AND adnum = attnum
WHERE attrelid = $1 AND attnum > 0 AND NOT attisdropped ORDER BY attnum;

-- name: installed_captures
SELECT name, table_name, function_name, digest, kind = 'table' AND (fires OR NOT deletes_rows), its_table, fires, fault,
    app_routes
FROM {schema}.source JOIN {schema}.captured_tables() c ON c.source = name ORDER BY name;

-- name: capture_body
-- {note}
BEGIN{truncation}
    BEGIN
        PERFORM {send};{delete}
    EXCEPTION WHEN OTHERS THEN
        PERFORM {send_or_refuse};{delete_or_warn}
    END;
    RETURN NULL;
END

-- name: capture_truncation
    IF TG_OP = 'TRUNCATE' THEN
        PERFORM {send};
        RETURN NULL;
    END IF;

-- name: capture_delete
        DELETE FROM {table} t WHERE t.ctid = NEW.ctid AND t.tableoid = NEW.tableoid;
        IF NOT FOUND THEN -- its own transaction has deleted it, or updated it
            DELETE FROM {table} t
            WHERE t.ctid = (SELECT currtid2(NEW.tableoid::regclass::text, NEW.ctid)) AND t.tableoid = NEW.tableoid;
        END IF;

-- name: capture_delete_or_warn
        BEGIN
        {delete}
        EXCEPTION WHEN OTHERS THEN
            RAISE WARNING 'outbox-relay has sent a row of %, and cannot delete it: %', TG_TABLE_NAME, SQLERRM;
        END;

-- name: create_capture
-- It runs with its owner's rights, so producers need none. The table's owner needs EXECUTE to add partitions.
-- A scan of the whole table, however small, would make serializable transactions fail each other.
CREATE FUNCTION {schema}.{function}() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET lock_timeout = 0 SET enable_seqscan = off SET jit = off {settings} AS {body};
REVOKE ALL ON FUNCTION {schema}.{function}() FROM PUBLIC;
GRANT EXECUTE ON FUNCTION {schema}.{function}() TO {owner};
CREATE CONSTRAINT TRIGGER {trigger} AFTER {events} ON {table} DEFERRABLE INITIALLY DEFERRED
FOR EACH ROW EXECUTE FUNCTION {schema}.{function}();

-- name: tables_open_to_truncate
-- Partitions inherit no TRUNCATE trigger, and can be truncated by themselves.
SELECT tgrelid::regclass::text FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid
WHERE tgname = $1::text::name AND (relkind = 'r' OR tgparentid = 0) AND has_table_privilege(tgrelid, 'TRIGGER')
    AND NOT EXISTS (SELECT FROM pg_trigger t WHERE t.tgrelid = c.oid AND t.tgname = ($1::text || '_truncate')::name);

-- name: capture_truncate
CREATE TRIGGER {trigger} BEFORE TRUNCATE ON {table} EXECUTE FUNCTION {schema}.{function}();

-- name: drop_capture
-- Unlike DROP TRIGGER, this does not need the table's owner.
DROP FUNCTION IF EXISTS {schema}.{function}() CASCADE;

-- name: forget_source
DELETE FROM {schema}.source WHERE name = $1;

-- name: record_capture
INSERT INTO {schema}.source (name, kind, table_name, function_name, digest, columns, shape, deletes_rows)
VALUES ($1, $2::text, $3, $4, $5, $6::text[], {schema}.table_shape($7, $2::text, $6::text[]), $8);

-- name: refresh_capture
-- What can change while the trigger stays as it is.
UPDATE {schema}.source SET app_routes = $2::text[], table_oid = $3,
    column_numbers = ARRAY(SELECT attnum FROM pg_attribute WHERE attrelid = $3 AND attname = ANY(columns))
WHERE name = $1;

-- name: count_rows
SELECT count(*) FROM {table} t WHERE {after};

-- name: move_rows
-- Within one statement a row keeps its place. Waiting for a row could deadlock the application.
WITH listed AS MATERIALIZED (
    SELECT t.tableoid AS part, t.ctid AS place, t.*::{table} AS whole FROM {table} t ORDER BY {order} FOR UPDATE NOWAIT
), gone AS (
    DELETE FROM {table} t USING listed WHERE t.ctid = listed.place AND t.tableoid = listed.part
)
SELECT count({send}) FROM listed;

-- name: copy_rows
WITH listed AS MATERIALIZED (SELECT t.*::{table} AS whole FROM {table} t ORDER BY {order})
SELECT count({send}) FROM listed;

-- name: backfill_position
SELECT backfilled_to::text FROM {schema}.source WHERE name = $1 FOR UPDATE;

-- name: save_backfill_position
UPDATE {schema}.source SET backfilled_to = $2::json WHERE name = $1;

-- name: after_position
-- Filled in over a real row, since a column's domain may forbid NULL.
({keys}) > (SELECT {keys} FROM json_populate_record((SELECT t.*::{table} FROM {table} t LIMIT 1), $1::json))

-- name: backfill_rows
-- The lock reads each row's newest state, and holds its next change back until this has committed.
-- The position comes from the unlocked list, since a locked row may come back with another key.
WITH next AS MATERIALIZED (
    SELECT {keys} FROM {table} t WHERE {after} ORDER BY {keys} LIMIT $2
), listed AS MATERIALIZED (
    SELECT t.*::{table} AS whole FROM next JOIN {table} t USING ({keys}) FOR SHARE OF t {wait}
)
SELECT (SELECT count({send}) FROM listed), (SELECT to_json(last.*)::text FROM (TABLE next ORDER BY {keys_falling} LIMIT 1) last);

-- name: refused_for_lost_column
-- While a column that the trigger reads is gone, it refuses every row. So nothing has overtaken these.
SELECT position FROM {schema}.refused r JOIN {schema}.source s ON s.name = r.source
WHERE s.name = $1 AND lacked_column
    AND NOT s.columns <@ ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = $2)
ORDER BY position FOR UPDATE OF r;

-- name: retry_captured
WITH gone AS (
    DELETE FROM {schema}.refused WHERE position = $1 RETURNING operation, convert_from(body, 'UTF8')::json AS kept
), listed AS MATERIALIZED (
    SELECT operation, {schema}.restored_row(kept, 'old', NULL::{table}, {columns}) AS old_row,
        {schema}.restored_row(kept, 'new', NULL::{table}, {columns}) AS new_row
    FROM gone
)
SELECT {send} FROM listed;
