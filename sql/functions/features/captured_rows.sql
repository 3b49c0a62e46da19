-- What a captured table's trigger calls. `relay/sources/capture` writes that trigger's own function.
-- These run inside the application's commit, so they make no settings of their own.

-- Enqueues a row of an outbox table. With `maybe_json`, bytes that are JSON become a JSON payload.
CREATE OR REPLACE FUNCTION {schema}.send_row(
    source_name text, row_id text, topic text, key text, key_scope text, headers jsonb,
    payload json, bytes bytea, maybe_json boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    id uuid;
BEGIN
    IF row_id IS NULL OR row_id = '' THEN
        id := gen_random_uuid();
    ELSIF translate(row_id, '0123456789abcdefABCDEF', repeat('0', 22)) IN ('00000000-0000-0000-0000-000000000000', repeat('0', 32)) THEN
        id := row_id::uuid;
    ELSE -- a UUID of version 8, which is the same for a repeat and differs between sources
        id := overlay(overlay(left(encode(sha256(convert_to(source_name || ' ' || row_id, 'UTF8')), 'hex'), 32)
            PLACING '8' FROM 13) PLACING '8' FROM 17)::uuid;
        headers := coalesce(headers, '{}') || jsonb_build_object('source-id', row_id);
    END IF;
    IF octet_length(key) > 1024 THEN -- a hash keeps its order
        headers := coalesce(headers, '{}') || jsonb_build_object('source-key', key);
        key := encode(sha256(convert_to(key, 'UTF8')), 'hex');
    END IF;
    IF maybe_json AND bytes IS NOT NULL THEN
        BEGIN
            payload := convert_from(bytes, 'UTF8')::json;
            bytes := NULL;
        EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
            NULL;
        END;
    END IF;
    INSERT INTO {schema}.outbox (id, topic, key, lane, headers, payload, payload_bytes)
    VALUES (id, topic, key, {schema}.scoped_lane(key, key_scope), nullif(headers, '{}'),
        CASE WHEN bytes IS NULL THEN coalesce(payload, 'null') END, bytes);
END $$;

-- Enqueues an insert, an update or a delete. With `split_moves`, a row whose primary key changes is
-- deleted under one key and inserted under the other, so that each key's history is whole.
CREATE OR REPLACE FUNCTION {schema}.send_change(
    prefix text, operation text, old_key text, new_key text, old_state json, new_state json, headers jsonb,
    skip_same boolean, split_moves boolean
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF operation = 'UPDATE' AND old_key <> new_key THEN
        IF split_moves THEN
            PERFORM {schema}.send_change(prefix, 'DELETE', old_key, NULL, old_state, NULL, headers, false, false);
            operation := 'INSERT';
        END IF;
    ELSIF operation = 'UPDATE' AND skip_same AND old_state::text = new_state::text THEN
        RETURN;
    END IF;
    PERFORM {schema}.send_row(
        NULL, NULL, prefix || '.' || lower(operation COLLATE "C"), coalesce(new_key, old_key), prefix, headers,
        to_json(change), NULL, false)
    FROM (SELECT CASE WHEN operation <> 'INSERT' THEN old_state END AS old,
        CASE WHEN operation <> 'DELETE' THEN new_state END AS new) change;
END $$;

CREATE OR REPLACE FUNCTION {schema}.column_names(row_type regtype) RETURNS text[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(
        SELECT attname::text FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_type t ON typrelid = attrelid
        WHERE t.oid = row_type AND attnum > 0 AND NOT attisdropped ORDER BY attnum)
$$;

-- Like `to_json`, but the application's own types become their text where a cast of theirs to json fails.
CREATE OR REPLACE FUNCTION {schema}.row_as_json(whole anyelement) RETURNS json LANGUAGE plpgsql AS $$
DECLARE
    kept json;
BEGIN
    RETURN to_json(whole);
EXCEPTION WHEN OTHERS THEN
    EXECUTE (
        SELECT 'SELECT to_json(plain.*) FROM (SELECT ' || string_agg(format(
            CASE WHEN atttypid < 16384 OR {schema}.payload_form(atttypid) = 'json' THEN '($1).%1$I'
                ELSE 'CASE WHEN num_nulls(($1).%1$I) = 0 THEN concat(($1).%1$I) END AS %1$I' END,
            attname), ', ' ORDER BY attnum) || ') plain'
        FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_type t ON typrelid = attrelid
        WHERE t.oid = pg_typeof(whole) AND attnum > 0 AND NOT attisdropped
    ) INTO kept USING whole;
    RETURN kept;
END $$;

-- The columns that a source's settings leave out, if they choose some. A chosen one that was renamed is known by its
-- number. A restore can change those, and then the table's oid too.
CREATE OR REPLACE FUNCTION {schema}.columns_left_out(source_name text, row_type regtype, shown text[]) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    names text[] := {schema}.column_names(row_type);
BEGIN
    IF NOT shown <@ names THEN
        shown := shown || ARRAY(
            SELECT attname::text FROM {schema}.source s
            JOIN pg_catalog.pg_trigger ON tgrelid = s.table_oid AND tgname = 'relay_' || s.function_name
            JOIN pg_catalog.pg_attribute ON attrelid = s.table_oid AND attnum = ANY(s.column_numbers)
            WHERE s.name = source_name);
    END IF;
    RETURN ARRAY(SELECT name FROM unnest(names) name WHERE shown <> '{}' AND name <> ALL(shown));
END $$;

-- A row as JSON, with null for the columns that are `left_out`.
CREATE OR REPLACE FUNCTION {schema}.row_without(whole anyelement, left_out text[]) RETURNS json LANGUAGE plpgsql STRICT AS $$
BEGIN
    RETURN {schema}.row_as_json(
        jsonb_populate_record(whole, jsonb_object(left_out, array_fill(NULL::text, ARRAY[cardinality(left_out)]))));
EXCEPTION WHEN integrity_constraint_violation THEN -- a domain that forbids NULL
    RETURN (SELECT json_object_agg(key, CASE WHEN key <> ALL(left_out) THEN value END)
        FROM json_each({schema}.row_as_json(whole)));
END $$;

-- Runs `sending` on a row, or else keeps the row in `refused`, under the topic and key that `naming` gives.
-- Both take the operation, the old row and the new row. They are planned afresh, so they still work
-- where a column's new type has broken the plan that a session keeps for the trigger.
CREATE OR REPLACE FUNCTION {schema}.send_or_refuse(
    source_name text, sending text, naming text, shown text[], its_operation text, old_row anyelement, new_row anyelement
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    why text;
    lacked boolean;
    its_topic text;
    its_key text;
BEGIN
    BEGIN
        EXECUTE sending USING its_operation, old_row, new_row;
        RETURN;
    EXCEPTION WHEN OTHERS THEN
        why := SQLERRM;
        lacked := SQLSTATE = '42703';
    END;
    BEGIN
        EXECUTE naming INTO its_topic, its_key USING its_operation, old_row, new_row;
    EXCEPTION WHEN OTHERS THEN
        NULL; -- their columns are the ones that are gone
    END;
    INSERT INTO {schema}.refused (source, reason, id, topic, key, operation, lacked_column, body)
    SELECT source_name, why, gen_random_uuid(), its_topic, its_key, its_operation, lacked,
        convert_to(to_json(whole)::text, 'UTF8')
    FROM {schema}.columns_left_out(source_name, pg_typeof(new_row), shown) left_out, LATERAL (
        SELECT {schema}.row_without(old_row, left_out) AS old, {schema}.row_without(new_row, left_out) AS new, left_out) whole;
END $$;

-- Sends a delete for each row that a TRUNCATE of `emptied` is about to remove. `sending` and `guarded` are calls on
-- the rows `whole` and `nothing`. A partition that has this trigger sends its own, and one that was detached none.
CREATE OR REPLACE FUNCTION {schema}.send_truncation(
    source_name text, prefix text, sending text, guarded text, emptied regclass, its_trigger name
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    each_row CONSTANT text :=
        'SELECT count(%s) FROM (SELECT t.*::%2$s AS whole, NULL::%2$s AS nothing FROM ONLY %2$s t OFFSET 0) listed';
    its_function oid := (SELECT tgfoid FROM pg_trigger WHERE tgrelid = emptied AND tgname = its_trigger);
    part regclass;
    why text;
BEGIN
    BEGIN
        FOR part IN
            SELECT tgrelid FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid
            WHERE tgfoid = its_function AND relkind = 'r'
                AND (tgrelid = emptied OR tgrelid IN (SELECT relid FROM pg_partition_tree(emptied)))
            GROUP BY 1 HAVING bool_or(tgname <> its_trigger) AND (tgrelid = emptied OR bool_and(tgname <> its_trigger))
        LOOP
            BEGIN
                EXECUTE format(each_row, sending, part);
            EXCEPTION WHEN OTHERS THEN
                EXECUTE format(each_row, guarded, part);
            END;
        END LOOP;
        IF current_setting('transaction_isolation') IN ('repeatable read', 'serializable') THEN
            why := 'it also removes rows that are newer than its transaction''s snapshot';
        END IF;
    EXCEPTION WHEN OTHERS THEN
        why := SQLERRM;
    END;
    IF why IS NOT NULL THEN
        INSERT INTO {schema}.refused (source, reason, id, topic, body)
        VALUES (source_name, format('a TRUNCATE of %s may have deleted rows unseen: %s', emptied, why), gen_random_uuid(),
            prefix || '.truncate', '{"old": null, "new": null}');
    END IF;
END $$;

-- Makes a refused row a row of its table again. A column that was renamed since is known by its position.
CREATE OR REPLACE FUNCTION {schema}.restored_row(body json, side text, blank anyelement, needed text[]) RETURNS anyelement
LANGUAGE plpgsql AS $$
DECLARE
    kept json := body -> side;
    names text[] := {schema}.column_names(pg_typeof(blank));
    had text[];
    lacking text;
BEGIN
    IF json_typeof(kept) = 'null' THEN
        RETURN NULL;
    END IF;
    had := ARRAY(SELECT json_object_keys(kept));
    IF cardinality(had) = cardinality(names) THEN
        SELECT json_object_agg(CASE WHEN key <> ALL(names) AND names[n] <> ALL(had) THEN names[n] ELSE key END, value)
        INTO kept FROM json_each(kept) WITH ORDINALITY fields(key, value, n);
    END IF;
    SELECT name INTO lacking FROM unnest(needed) name
    WHERE kept -> name IS NULL
        OR (body -> 'left_out')::jsonb ? had[array_position(ARRAY(SELECT json_object_keys(kept)), name)];
    IF FOUND THEN
        RAISE EXCEPTION 'the row was kept without its column %', lacking;
    END IF;
    RETURN json_populate_record(blank, kept);
END $$;
