-- The outbox is read from two floors, a position for ready rows and a time for delayed ones, so that no
-- scan walks over the dead rows below them. A floor passes a point once no row remains below it, and each
-- transaction that could still commit one there has either ended or been noted as a late writer.

-- The floors for the calling statement. They fall back in the very snapshot that first sees a late
-- writer's rows, so none of those is overtaken. A copy of the database has no such writer, and is safe too.
CREATE OR REPLACE FUNCTION {schema}.floors() RETURNS TABLE (ready bigint, delayed timestamptz) LANGUAGE sql STABLE AS $$
    SELECT least(floor, ended.ready), least(delayed_floor, ended.delayed) FROM {schema}.outbox_floor, LATERAL (
        SELECT min(its_floor) AS ready, min(its_delayed_floor) AS delayed
        FROM unnest(late_writers, late_floors, late_delayed_floors) late(writer, its_floor, its_delayed_floor)
        WHERE late_writers <> '{}' AND writer NOT IN (SELECT pg_snapshot_xip(pg_current_snapshot()))
    ) ended
$$;

CREATE OR REPLACE FUNCTION {schema}.drop_floors() RETURNS void LANGUAGE plpgsql {pinned} AS $$
BEGIN
    UPDATE outbox_floor SET floor = DEFAULT, delayed_floor = DEFAULT, floor_seq = DEFAULT,
        candidate = DEFAULT, candidate_at = DEFAULT, candidate_seq = DEFAULT, candidate_writers = DEFAULT,
        late_writers = DEFAULT, late_floors = DEFAULT, late_delayed_floors = DEFAULT;
END $$;

-- Needs the intake lock.
CREATE OR REPLACE FUNCTION {schema}.raise_floors() RETURNS void LANGUAGE plpgsql {pinned} SET enable_sort = off AS $$
DECLARE
    mark outbox_floor := (SELECT f FROM outbox_floor f);
    moment timestamptz := clock_timestamp();
    issued bigint := last_position();
    writers text[];
    late xid8[];
    all_known boolean;
BEGIN
    -- Read after `issued`: a transaction takes this lock before it draws a position. Preparing can change a
    -- transaction's name, so any prepared one may be among the candidate's writers.
    WITH locks AS MATERIALIZED (SELECT * FROM pg_locks), writing AS (
        SELECT virtualtransaction, pid IS NULL OR virtualtransaction = ANY(mark.candidate_writers) AS is_late, (
            SELECT running FROM pg_snapshot_xip(pg_current_snapshot()) running, locks own
            WHERE own.virtualtransaction = l.virtualtransaction AND own.transactionid = running::xid
                AND own.mode = 'ExclusiveLock' AND own.granted LIMIT 1) AS id
        FROM locks l WHERE relation = 'outbox'::regclass AND mode = 'RowExclusiveLock'
            AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    )
    SELECT coalesce(array_agg(virtualtransaction), '{}'), array_agg(id) FILTER (WHERE is_late),
        coalesce(bool_and(id IS NOT NULL) FILTER (WHERE is_late), true)
    INTO writers, late, all_known FROM writing;
    IF NOT all_known THEN -- it has no transaction id yet
        RETURN;
    END IF;

    -- One statement, so that a late writer is forgotten in the snapshot that has looked for its rows.
    UPDATE outbox_floor SET
        floor = least(mark.candidate, (SELECT position FROM ready_rows() LIMIT 1)),
        delayed_floor = least(mark.candidate_at, (
            SELECT deliver_at FROM outbox WHERE deliver_at > created_at AND deliver_at >= (SELECT delayed FROM floors())
            ORDER BY deliver_at LIMIT 1)),
        floor_seq = mark.candidate_seq,
        candidate = issued + 1, candidate_at = moment, candidate_writers = writers,
        candidate_seq = coalesce(pg_sequence_last_value('last_seq'), 0),
        (late_writers, late_floors, late_delayed_floors) = (
            SELECT coalesce(array_agg(writer), '{}'), coalesce(array_agg(its_floor), '{}'),
                coalesce(array_agg(its_delayed_floor), '{}')
            FROM (
                SELECT * FROM unnest(mark.late_writers, mark.late_floors, mark.late_delayed_floors)
                UNION ALL
                SELECT writer, mark.floor, mark.delayed_floor FROM unnest(late) writer WHERE writer <> ALL(mark.late_writers)
            ) noted(writer, its_floor, its_delayed_floor)
            WHERE writer IN (SELECT pg_snapshot_xip(pg_current_snapshot())));
END $$;

-- A row can be put below a floor by hand, or by a clock that steps back. This looks at everything, so it is
-- the one scan that an old snapshot slows, and it is made less often then.
CREATE OR REPLACE FUNCTION {schema}.look_below_floors() RETURNS void LANGUAGE plpgsql {pinned} SET enable_sort = off AS $$
BEGIN
    IF (SELECT ready > (
            SELECT position FROM outbox WHERE (deliver_at IS NULL OR deliver_at <= created_at) AND position < ready
            ORDER BY position LIMIT 1)
        OR delayed > (
            SELECT deliver_at FROM outbox WHERE deliver_at > created_at AND deliver_at < delayed ORDER BY deliver_at LIMIT 1)
        FROM floors())
    THEN
        PERFORM pg_advisory_xact_lock(lock_key('intake'));
        PERFORM drop_floors();
    END IF;
END $$;
