-- How each source is doing. A captured table is judged from the catalog, so it needs no host.

-- How a column's value becomes a payload.
CREATE OR REPLACE FUNCTION {schema}.payload_form(its_type oid) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE coalesce(nullif(typbasetype, 0), oid)::regtype WHEN 'json'::regtype THEN 'json' WHEN 'jsonb'::regtype THEN 'json'
        WHEN 'bytea'::regtype THEN 'bytes' WHEN 'oid'::regtype THEN 'large object' ELSE 'text' END
    FROM pg_catalog.pg_type WHERE oid = its_type
$$;

-- A deferrable one does not count: two rows can share a key for a while, which would mix their histories.
CREATE OR REPLACE FUNCTION {schema}.primary_key(its_table oid) RETURNS text[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(
        SELECT attname::text FROM pg_catalog.pg_constraint, unnest(conkey) WITH ORDINALITY part(number, n), pg_catalog.pg_attribute
        WHERE conrelid = its_table AND contype = 'p' AND NOT condeferrable AND attrelid = its_table AND attnum = number ORDER BY n)
$$;

-- A table that inherits from this one. Unlike a partition, it does not get the trigger.
CREATE OR REPLACE FUNCTION {schema}.heir_of(its_table oid) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT min(inhrelid::regclass::text) FROM pg_catalog.pg_inherits JOIN pg_catalog.pg_class c ON c.oid = inhrelid
    WHERE inhparent = its_table AND NOT relispartition
$$;

-- All that a trigger's function presumes of its table.
CREATE OR REPLACE FUNCTION {schema}.table_shape(its_table oid, kind text, columns text[]) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT concat_ws(' ', (pg_catalog.pg_identify_object('pg_catalog.pg_class'::regclass, its_table, 0)).identity,
        CASE WHEN kind = 'changes' THEN {schema}.primary_key(its_table) END,
        ARRAY(SELECT attname || CASE WHEN kind = 'table' THEN ' ' || {schema}.payload_form(atttypid) ELSE '' END
            FROM pg_catalog.pg_attribute WHERE attrelid = its_table AND attname = ANY(columns) ORDER BY attname))
$$;

-- Each captured source's trigger. `fault` is NULL, or says what is wrong with it.
CREATE OR REPLACE FUNCTION {schema}.captured_tables() RETURNS TABLE (source text, its_table oid, fires boolean, fault text)
LANGUAGE sql STABLE {scanning} AS $$
    SELECT s.name, tgrelid, coalesce(fires, false), CASE
        WHEN t.oid IS NULL THEN 'is missing'
        WHEN NOT fires THEN 'is disabled'
        WHEN tgtype & 8 <> 0 -- it captures deletes
            AND NOT EXISTS (SELECT FROM pg_trigger other WHERE other.tgrelid = t.tgrelid AND other.tgname = t.tgname || '_truncate')
            THEN 'is missing for TRUNCATE'
        WHEN heir_of(tgrelid) IS NOT NULL THEN 'misses the rows of ' || heir_of(tgrelid) || ', which inherits from it'
        WHEN gone IS NOT NULL THEN 'is out of date: it reads the column ' || gone || ', which is gone'
        WHEN s.shape <> table_shape(tgrelid, s.kind, s.columns) THEN 'is out of date: the table has changed'
        WHEN s.digest <> encode(sha256(convert_to(prosrc, 'UTF8')), 'hex') THEN 'is out of date: its function was edited'
        END
    FROM source s
    LEFT JOIN pg_proc p ON proname = s.function_name AND pronamespace = {schema_text}::regnamespace
    LEFT JOIN pg_trigger t ON tgfoid = p.oid AND tgparentid = 0 AND tgconstraint <> 0,
    -- Each partition has a trigger of its own.
    LATERAL (SELECT bool_and(tgenabled IN ('O', 'A')) AS fires FROM pg_trigger WHERE tgfoid = t.tgfoid) f,
    LATERAL (
        SELECT min(name) AS gone FROM unnest(s.columns) name
        WHERE NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = t.tgrelid AND attname = name)
    ) g
    WHERE s.function_name IS NOT NULL
$$;

-- Counts up to 10,000 rows. NULL if this role may not see them all, or the table is locked.
CREATE OR REPLACE FUNCTION {schema}.rows_left(its_table oid, OUT rows_left bigint)
LANGUAGE plpgsql STRICT {scanning} SET lock_timeout = '20ms' SET row_security = off AS $$
BEGIN
    EXECUTE format('SELECT count(*) FROM (SELECT FROM %s LIMIT 10000) some_rows', its_table::regclass) INTO rows_left;
EXCEPTION WHEN insufficient_privilege OR lock_not_available OR undefined_table THEN
    NULL;
END $$;

-- A row with a `cause` is a problem.
CREATE OR REPLACE FUNCTION {schema}.source_states() RETURNS TABLE (
    name text, kind text, state text, waiting bigint, lag_seconds float8, refused bigint, cause text, fix text,
    since timestamptz, seen_at timestamptz
) LANGUAGE plpgsql {scanning} AS $$
DECLARE
    s record;
BEGIN
    FOR s IN
        SELECT coalesce(known.name, r.source) AS its_name, known.*, c.its_table, c.fault, r.total, r.first_at,
            (SELECT reason FROM refused WHERE position = r.latest) AS reason
        FROM source known LEFT JOIN captured_tables() c ON c.source = known.name
        FULL JOIN (
            SELECT source, count(*) AS total, min(refused_at) AS first_at, max(position) AS latest FROM refused GROUP BY source
        ) r ON r.source = known.name
        ORDER BY 1
    LOOP
        SELECT s.its_name, coalesce(s.kind, 'removed'), coalesce(s.state, 'ok'), s.waiting, s.lag_seconds,
            coalesce(s.total, 0), NULL, NULL, s.since, s.seen_at
        INTO name, kind, state, waiting, lag_seconds, refused, cause, fix, since, seen_at;
        IF s.function_name IS NOT NULL THEN
            waiting := CASE WHEN s.deletes_rows THEN rows_left(s.its_table) WHEN s.fault IS NULL THEN 0 END;
            lag_seconds := CASE WHEN waiting = 0 THEN 0 END;
            IF s.fault IS NOT NULL THEN
                cause := format('The trigger of source %s on %s %s.', name, s.table_name, s.fault);
                fix := 'See that the source''s settings fit the table, then run: relay migrate';
            ELSIF waiting > 0 THEN
                cause := format('Source %s has rows in %s that its trigger did not see, or could not delete.', name, s.table_name);
                fix := format('Delete them if they were sent. Otherwise run: relay sources backfill %s', name);
            END IF;
            state := CASE WHEN cause IS NULL THEN 'ok' ELSE 'failing' END;
        ELSIF s.name IS NOT NULL AND (seen_at > now() - interval '20 s') IS NOT TRUE THEN
            SELECT 'no_host', NULL, NULL, seen_at INTO state, waiting, lag_seconds, since;
            cause := CASE WHEN seen_at IS NOT NULL THEN format('No host reads source %s.', name) END;
            fix := CASE WHEN seen_at IS NOT NULL THEN
                'Start a host that has it. If it was taken out of the settings, run: relay migrate' END;
        ELSIF state = 'failing' THEN
            cause := format('Source %s cannot be read: %s', name, s.cause);
            fix := format('Check the broker, and the settings under [sources.%s]. The relay keeps trying.', name);
        END IF;
        IF refused > 0 THEN
            since := CASE WHEN cause IS NULL THEN s.first_at ELSE since END;
            cause := concat_ws(' ', cause, format('The outbox refused %s message%s from source %s. The latest reason: %s',
                refused, CASE WHEN refused > 1 THEN 's' END, name, s.reason));
            fix := coalesce(fix, format('See them, then retry or discard them: relay sources refused list --source %s', name));
        END IF;
        RETURN NEXT;
    END LOOP;
END $$;
