CREATE OR REPLACE FUNCTION {schema}.fall_behind(route_ids integer[]) RETURNS void LANGUAGE plpgsql {pinned} AS $$
BEGIN
    UPDATE route SET unrouted_after = (SELECT min(seq) - 1 FROM message WHERE routes = '{}') WHERE id = ANY(route_ids);
END $$;

CREATE OR REPLACE FUNCTION {schema}.register(definitions jsonb, by_worker text) RETURNS void LANGUAGE plpgsql {scanning} AS $$
BEGIN
    IF definitions <> '[]' THEN
        PERFORM enrol(by_worker, definitions);
    END IF;
END $$;

-- Does one step of giving new routes the unrouted messages and the history that they asked for.
-- These go back into the outbox in their old order, ahead of all that producers wrote. Intake takes
-- nothing until no route is behind, so the size of the job bounds no statement and breaks no order.
CREATE OR REPLACE FUNCTION {schema}.catch_up(step integer) RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    behind route;
    upto bigint;
    ahead CONSTANT bigint := -(1::bigint << 62);
BEGIN
    IF NOT pg_try_advisory_xact_lock(lock_key('routes')) THEN
        RETURN;
    END IF;
    SELECT * INTO behind FROM route WHERE unrouted_after IS NOT NULL OR history_after IS NOT NULL LIMIT 1;

    IF behind.history_after IS NOT NULL THEN
        upto := stretch_end(behind.history_after, pg_sequence_last_value('last_seq'), step);
        INSERT INTO outbox (position, created_at, id, only_route, topic, key, headers, payload, payload_bytes)
        OVERRIDING SYSTEM VALUE
        SELECT ahead + seq, created_at, id, behind.id, topic, key, headers, payload, payload_bytes FROM message
        WHERE seq > behind.history_after AND seq <= upto AND taken_at >= behind.history_since
            AND routes <> '{}' AND NOT is_copy AND takes(topic, behind.likes, behind.regexes);
        UPDATE route SET history_after = upto WHERE id = behind.id;
    ELSE
        upto := stretch_end(
            (SELECT min(seq) - 1 FROM message WHERE routes = '{}' AND seq > behind.unrouted_after),
            pg_sequence_last_value('last_seq'), step);
        WITH adopted AS (
            DELETE FROM message WHERE routes = '{}' AND seq > behind.unrouted_after AND seq <= upto
                AND takes(topic, behind.likes, behind.regexes)
            RETURNING *
        )
        INSERT INTO outbox (position, created_at, id, topic, key, headers, payload, payload_bytes)
        OVERRIDING SYSTEM VALUE
        SELECT ahead + seq, created_at, id, topic, key, headers, payload, payload_bytes FROM adopted;
        UPDATE route SET unrouted_after = upto WHERE id = behind.id;
    END IF;
    IF upto IS NOT NULL THEN
        UPDATE outbox_floor SET floor = ahead;
    END IF;
END $$;
