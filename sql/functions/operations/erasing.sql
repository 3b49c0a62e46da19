-- Erasing a key's messages where they are outside the log. `erase_step` does those inside. Each returns how many.

CREATE OR REPLACE FUNCTION {schema}.erase_outbox(its_key text) RETURNS integer LANGUAGE plpgsql {scanning} AS $$
DECLARE
    places tid[];
    ids uuid[];
    erased integer;
BEGIN
    SELECT array_agg(place), array_agg(id) INTO places, ids FROM (
        SELECT ctid AS place, id FROM outbox WHERE its_key IN (key, original_key(key, headers)) FOR UPDATE
    ) found;
    erased := drop_rows(places, 'erased');
    PERFORM forget(ids, '{}');
    RETURN erased;
END $$;

-- Those that have outlived their message in the log. The rest go with it.
CREATE OR REPLACE FUNCTION {schema}.erase_dead(its_key text) RETURNS integer LANGUAGE plpgsql {scanning} AS $$
DECLARE
    ids uuid[];
    dead_on integer[];
BEGIN
    WITH gone AS (
        DELETE FROM dead_letter d WHERE its_key IN (key, original_key(key, headers))
            AND NOT EXISTS (SELECT FROM message WHERE seq = d.seq)
        RETURNING id, route
    )
    SELECT array_agg(id), array_agg(route) INTO ids, dead_on FROM gone;
    PERFORM forget(ids, '{}'), erase_last_errors(dead_on);
    RETURN coalesce(cardinality(ids), 0);
END $$;
