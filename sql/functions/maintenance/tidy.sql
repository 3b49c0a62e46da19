-- Every row of a queue is soon dead, and its index entries stay until a vacuum, which any old snapshot
-- puts off for as long as it lasts. These keep the hot scans from walking over them.

-- Intake reads the outbox from a floor. The floor may pass a position only when no row remains below
-- it and every transaction that could still commit one has ended.
CREATE OR REPLACE FUNCTION {schema}.raise_floor() RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    mark outbox_floor := (SELECT f FROM outbox_floor f);
    issued bigint := last_position();
    writers text[];
    any_prepared boolean;
BEGIN
    IF issued < mark.candidate - 1 THEN -- the sequence was restarted
        UPDATE outbox_floor SET floor = DEFAULT, candidate = DEFAULT, candidate_writers = DEFAULT;
        RETURN;
    END IF;
    -- Read after `issued`. A transaction takes this lock before it draws a position.
    SELECT coalesce(array_agg(virtualtransaction), '{}'), bool_or(pid IS NULL) INTO writers, any_prepared
    FROM pg_locks WHERE relation = 'outbox'::regclass AND mode = 'RowExclusiveLock'
        AND database = (SELECT oid FROM pg_database WHERE datname = current_database());
    IF any_prepared OR writers && mark.candidate_writers THEN -- preparing changes a transaction's name
        RETURN;
    END IF;
    UPDATE outbox_floor SET candidate = issued + 1, candidate_writers = writers,
        floor = least(mark.candidate, (SELECT position FROM ready_rows() LIMIT 1));
END $$;

-- All of a route's runs carry its epoch, which is part of their indexes. A new epoch leaves every
-- dead entry behind. A route with many runs keeps its epoch: its batches are large enough not to mind.
CREATE OR REPLACE FUNCTION {schema}.renew_epoch(its {schema}.route, most integer) RETURNS integer
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    moved integer := 0;
    places tid[];
BEGIN
    IF (SELECT count(*) FROM (SELECT FROM runs_of(its.id, its.epoch) LIMIT most + 1) some_of_them) > most THEN
        RETURN 0;
    END IF;
    -- Until it was locked, a run could still be split, so look again until none is left.
    LOOP
        places := ARRAY(
            SELECT place FROM (SELECT lane FROM runs_of(its.id, its.epoch) ORDER BY lane) owed, LATERAL (
                SELECT ctid AS place FROM run
                WHERE route = its.id AND lane = owed.lane AND epoch = its.epoch FOR UPDATE) mine);
        UPDATE run SET epoch = its.epoch + 1 WHERE ctid = ANY(places);
        moved := moved + cardinality(places);
        EXIT WHEN NOT EXISTS (SELECT FROM runs_of(its.id, its.epoch));
    END LOOP;
    UPDATE route SET epoch = its.epoch + 1, epoch_seq = pg_sequence_last_value('last_seq') WHERE id = its.id;
    RETURN moved;
END $$;

-- `after` is how many messages pass between two epochs of a route. It waits long enough for the intake
-- under way and the workers lined up behind that.
CREATE OR REPLACE FUNCTION {schema}.tidy(after integer) RETURNS void
LANGUAGE plpgsql {pinned} SET lock_timeout = '400ms' AS $$
DECLARE
    its route;
    budget integer := 4000;
    logged bigint := pg_sequence_last_value('last_seq');
BEGIN
    -- The worker that reported an outage cannot see it end if others deliver all that was waiting.
    UPDATE route r SET unreachable_since = NULL WHERE unreachable_since IS NOT NULL
        AND NOT EXISTS (SELECT FROM runs_of(r.id, r.epoch) WHERE due <= now() OFFSET 0);
    IF NOT EXISTS (SELECT FROM route WHERE epoch_seq <= logged - after)
        AND last_position() - (SELECT floor FROM outbox_floor) BETWEEN -1 AND after THEN
        RETURN;
    END IF;
    PERFORM pg_advisory_xact_lock(lock_key('intake'));
    SET LOCAL lock_timeout = '100ms'; -- intake now waits for this
    PERFORM raise_floor();
    FOR its IN SELECT * FROM route WHERE epoch_seq <= logged - after ORDER BY id LOOP
        budget := budget - renew_epoch(its, budget);
    END LOOP;
EXCEPTION WHEN lock_not_available THEN
    NULL; -- next time
END $$;
