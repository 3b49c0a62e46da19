-- Every row of a queue is soon dead, and its index entries stay until a vacuum, which any old snapshot
-- puts off for as long as it lasts. These keep the hot scans from walking over them. For the outbox,
-- see core/floors.sql.

-- All of a route's runs carry its epoch, which is part of their indexes. A new epoch leaves every
-- dead entry behind. A route with over `most` runs keeps its epoch.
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
        WITH renewed AS (UPDATE run SET epoch = its.epoch + 1 WHERE ctid = ANY(places) RETURNING *)
        INSERT INTO ticket (route, epoch, priority, tenant, due)
        SELECT its.id, its.epoch + 1, priority, tenant, greatest(min(due), least(clock_timestamp(), (
            SELECT t.due FROM ticket t -- the line keeps its place
            WHERE t.route = its.id AND t.epoch = its.epoch AND t.tenant = r.tenant AND t.priority = r.priority LIMIT 1)))
        FROM renewed r WHERE worker IS NULL AND due < held() AND NOT is_suspect(suspicion) AND needs_ticket(priority, tenant)
        GROUP BY priority, tenant;
        moved := moved + cardinality(places);
        EXIT WHEN NOT EXISTS (SELECT FROM runs_of(its.id, its.epoch));
    END LOOP;
    DELETE FROM ticket WHERE route = its.id AND epoch = its.epoch;
    UPDATE route SET epoch = its.epoch + 1, epoch_seq = coalesce(pg_sequence_last_value('last_seq'), 0), epoch_at = now()
    WHERE id = its.id;
    RETURN moved;
END $$;

-- How many index entries a look for the route's next run walks over. The first look retires those that it can.
-- It is 0 for a route with work due, whose batches are large enough not to mind.
CREATE OR REPLACE FUNCTION {schema}.entries_in_the_way(its {schema}.route) RETURNS bigint
LANGUAGE plpgsql {pinned} SET enable_sort = off AS $$
DECLARE
    before bigint;
    first_due timestamptz;
BEGIN
    FOR look IN 1..2 LOOP
        before := pg_stat_get_xact_tuples_returned('run_due'::regclass);
        SELECT due INTO first_due FROM runs_of(its.id, its.epoch) LIMIT 1;
    END LOOP;
    RETURN CASE WHEN first_due <= now() THEN 0 ELSE pg_stat_get_xact_tuples_returned('run_due'::regclass) - before END;
END $$;

-- `after` is how many messages pass between two epochs of a route. It waits long enough for the intake
-- under way and the workers lined up behind that.
CREATE OR REPLACE FUNCTION {schema}.tidy(after integer) RETURNS void
LANGUAGE plpgsql {pinned} SET lock_timeout = '250ms' AS $$
DECLARE
    its route;
    budget integer := 4000;
    logged bigint := coalesce(pg_sequence_last_value('last_seq'), 0);
    mark outbox_floor := (SELECT f FROM outbox_floor f);
    restarted boolean := last_position() < mark.candidate - 1 OR logged < mark.candidate_seq;
    slices integer := (SELECT count(*) / 50 + 1 FROM route);
    worth jsonb;
BEGIN
    -- The worker that reported an outage cannot see it end if others deliver all that was waiting.
    UPDATE route r SET unreachable_since = NULL WHERE unreachable_since IS NOT NULL
        AND NOT EXISTS (SELECT FROM runs_of(r.id, r.epoch) WHERE due <= now() OFFSET 0);
    -- Dead entries that an old snapshot keeps cost every poll and claim. The more of them, and the longer,
    -- the more runs are worth moving. Each call looks at up to 50 routes.
    SELECT jsonb_object_agg(id, least(dead * greatest(date_part('epoch', now() - epoch_at), 1), 20000)::integer) INTO worth
    FROM (
        SELECT id, epoch_at, entries_in_the_way(route) AS dead FROM route
        WHERE id % slices = date_part('epoch', now())::bigint % slices OFFSET 0
    ) looked_at WHERE dead >= 50;
    IF NOT restarted AND worth IS NULL AND NOT EXISTS (SELECT FROM route WHERE epoch_seq <= logged - after)
        AND last_position() - (SELECT ready FROM floors()) <= after AND logged - mark.floor_seq <= after THEN
        RETURN;
    END IF;
    PERFORM pg_advisory_xact_lock(lock_key('intake'));
    SET LOCAL lock_timeout = '100ms'; -- intake now waits for this
    IF restarted THEN -- behind a pooler, a move to another server needs no new connection
        PERFORM repair_sequences();
        PERFORM drop_floors();
        RETURN;
    END IF;
    PERFORM raise_floors();
    FOR its IN SELECT * FROM route WHERE epoch_seq <= logged - after OR worth ? id::text ORDER BY id LOOP
        EXIT WHEN budget < 0;
        budget := budget - renew_epoch(its, greatest(budget, (worth ->> its.id::text)::integer));
    END LOOP;
EXCEPTION WHEN lock_not_available THEN
    NULL; -- next time
END $$;
