-- Taking owed messages away from a route: purge, remove and erase.
--
-- Each works in short steps, and leaves alone the messages that a worker has claimed: that worker will
-- count them off the run's `size` when it settles.

-- Comes before any run is locked. It keeps off retention, eviction, catching up and other operators,
-- which all change rows of the log or copy them. Intake, claims and settling go on.
CREATE OR REPLACE FUNCTION {schema}.lock_for_operator() RETURNS void LANGUAGE plpgsql {pinned} AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(lock_key('prune'));
    PERFORM pg_advisory_xact_lock(lock_key('routes'));
END $$;

-- A quick first pass for `purge_step`, which would take a million keys one at a time. Of the next `step`
-- runs from `at_lane`, it withdraws those that are short and need no care. `at_lane` is NULL at the end.
CREATE OR REPLACE FUNCTION {schema}.purge_short_runs(
    route_id integer, upto bigint, step integer, INOUT at_lane bigint, OUT purged integer
) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    last_lane bigint := (
        SELECT max(lane) FROM (SELECT lane FROM run WHERE route = route_id AND lane >= at_lane ORDER BY lane LIMIT step) next);
    places tid[];
    seqs bigint[];
BEGIN
    PERFORM lock_for_operator();
    places := ARRAY(
        SELECT ctid FROM run WHERE route = route_id AND lane BETWEEN at_lane AND last_lane
            AND worker IS NULL AND due < held() AND last_seq <= upto AND size <= 5
        FOR UPDATE SKIP LOCKED);
    WITH gone AS (DELETE FROM run WHERE ctid = ANY(places) RETURNING *)
    SELECT array_agg(seq) INTO seqs FROM gone, messages_of(gone.route, gone.lane, first_seq, last_seq);
    PERFORM drop_messages(route_id, seqs, 'purged');
    purged := coalesce(cardinality(seqs), 0);
    at_lane := last_lane + 1;
END $$;

-- Withdraws about `step` pending messages that are no newer than `upto`. Dead letters stay. It starts
-- in lane `at_lane`, after `at_seq`, and moves those on; `at_lane` is NULL when all is done.
CREATE OR REPLACE FUNCTION {schema}.purge_step(
    route_id integer, upto bigint, step integer, INOUT at_lane bigint, INOUT at_seq bigint, OUT purged integer
) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    owed run;
    seqs bigint[];
    kept_upto bigint;
BEGIN
    PERFORM lock_for_operator();
    purged := 0;
    WHILE step > 0 LOOP
        SELECT * INTO owed FROM run WHERE route = route_id AND lane >= at_lane ORDER BY lane LIMIT 1 FOR UPDATE;
        IF NOT FOUND THEN
            at_lane := NULL;
            RETURN;
        END IF;
        kept_upto := greatest(
            CASE WHEN owed.lane = at_lane THEN at_seq END,
            end_of_first(owed, CASE WHEN owed.due = held() THEN 1 ELSE owed.claimed END));
        seqs := ARRAY(
            SELECT seq FROM messages_of(
                route_id, owed.lane, greatest(owed.first_seq, kept_upto + 1), least(owed.last_seq, upto))
            LIMIT step);
        IF seqs <> '{}' THEN
            PERFORM drop_messages(route_id, seqs, 'purged'), shrink(owed, cardinality(seqs));
        END IF;
        purged := purged + cardinality(seqs);
        IF cardinality(seqs) = step THEN
            at_lane := owed.lane;
            at_seq := seqs[step];
            RETURN;
        END IF;
        at_lane := owed.lane + 1;
        at_seq := 0;
        step := step - cardinality(seqs) - 4; -- a run costs as much as a few messages
    END LOOP;
END $$;

-- One step of deleting a route with its runs and dead letters. `outcome` is 'more', 'done' or 'served'.
CREATE OR REPLACE FUNCTION {schema}.remove_step(
    route_id integer, step integer, OUT outcome text, OUT removed bigint
) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    runs bigint;
    letters bigint;
BEGIN
    -- No intake, and no worker joining.
    PERFORM pg_advisory_xact_lock(lock_key('intake'));
    PERFORM pg_advisory_xact_lock(lock_key('routes'));
    IF is_served(route_id) THEN
        outcome := 'served';
        RETURN;
    END IF;
    WITH gone AS (
        DELETE FROM run WHERE route = route_id AND lane = ANY(ARRAY(
            SELECT lane FROM run WHERE route = route_id ORDER BY lane LIMIT step FOR UPDATE))
        RETURNING size - (due = held())::integer AS size
    )
    SELECT count(*), coalesce(sum(size), 0) INTO runs, removed FROM gone;
    outcome := 'more';
    IF runs > 0 THEN
        RETURN;
    END IF;
    DELETE FROM dead_letter WHERE route = route_id AND seq = ANY(ARRAY(
        SELECT seq FROM dead_letter WHERE route = route_id ORDER BY seq LIMIT step));
    GET DIAGNOSTICS letters = ROW_COUNT;
    removed := letters;
    IF letters = 0 THEN
        -- A copy for a route that is gone would be taken in as unrouted.
        removed := drop_copies(route_id);
        DELETE FROM route WHERE id = route_id;
        outcome := 'done';
    END IF;
END $$;

CREATE OR REPLACE FUNCTION {schema}.drop_copies(route_id integer, OUT dropped bigint) LANGUAGE plpgsql {scanning} AS $$
DECLARE
    payloads uuid[];
BEGIN
    WITH gone AS (DELETE FROM outbox WHERE only_route = route_id RETURNING payload_id)
    SELECT count(*), array_agg(payload_id) FILTER (WHERE payload_id IS NOT NULL) INTO dropped, payloads FROM gone;
    PERFORM release_payloads(payloads);
END $$;

CREATE OR REPLACE FUNCTION {schema}.is_served(route_id integer) RETURNS boolean LANGUAGE sql {scanning} AS $$
    SELECT EXISTS (
        SELECT FROM {schema}.route r JOIN {schema}.heartbeat h ON h.routes ? r.name
        WHERE r.id = route_id AND h.expires_at > clock_timestamp())
$$;

-- Returns why not, or NULL when it is done. A live worker would register the old name again.
CREATE OR REPLACE FUNCTION {schema}.rename_route(route_id integer, new_name text) RETURNS text
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    -- A route that has endpoints finds its second half by name.
    delivery integer := (
        SELECT delivery_route(name) FROM route r WHERE id = route_id AND EXISTS (SELECT FROM endpoint WHERE route = r.name));
BEGIN
    PERFORM pg_advisory_xact_lock(lock_key('routes'));
    IF is_served(route_id) OR is_served(delivery) THEN
        RETURN 'served';
    ELSIF EXISTS (SELECT FROM route WHERE name = new_name OR (name = new_name || '-delivery' AND delivery IS NOT NULL)) THEN
        RETURN 'taken';
    END IF;
    UPDATE route SET name = new_name || '-delivery' WHERE id = delivery;
    UPDATE route SET name = new_name WHERE id = route_id;
    RETURN NULL;
END $$;

-- Deletes the next `step` messages of a key from the log, with their dead letters, and says how many had
-- to be left because a worker has them. With `force` it takes those runs from their workers instead, at
-- the price of repeating what else is in them. `at_seq` is NULL when the key has no more.
CREATE OR REPLACE FUNCTION {schema}.erase_step(
    its_key text, step integer, force boolean, INOUT at_seq bigint, OUT erased integer, OUT busy integer
) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    seqs bigint[];
    ids uuid[];
    payloads uuid[];
    dead_on integer[];
    locked run[];
    spared bigint[];
    losses jsonb;
    owed run;
BEGIN
    PERFORM lock_for_operator();
    seqs := ARRAY(
        SELECT seq FROM unnest(lanes_of(its_key)) its_lane, LATERAL (
            SELECT seq FROM message WHERE lane = its_lane AND seq + 0 > at_seq AND key = its_key ORDER BY seq + 0 LIMIT step) m
        UNION
        (SELECT seq FROM endpoint_copies(its_key) WHERE seq + 0 > at_seq ORDER BY seq + 0 LIMIT step)
        ORDER BY 1 LIMIT step);
    at_seq := seqs[step];
    locked := ARRAY(
        SELECT mine FROM (
            SELECT DISTINCT o.route, o.lane FROM message m, unnest(m.routes) signed, run_owing(signed, m.lane, m.seq) o
            WHERE m.seq = ANY(seqs) ORDER BY 1, 2 -- whoever waits for runs locks them in this order
        ) owing, LATERAL (SELECT run AS mine FROM run WHERE route = owing.route AND lane = owing.lane FOR UPDATE) r);

    -- A later statement, because a claim that the locks waited for may have cut off a run that is not ours.
    WITH claims AS (
        SELECT jsonb_object_agg(r.route || ':' || r.lane, CASE WHEN force THEN 0 ELSE end_of_first(r, r.claimed) END) AS upto
        FROM unnest(locked) r
    ), owing AS MATERIALIZED (
        SELECT m.seq, o.route || ':' || o.lane AS its_run
        FROM message m, unnest(m.routes) signed, run_owing(signed, m.lane, m.seq) o WHERE m.seq = ANY(seqs)
    ), in_use AS (
        SELECT DISTINCT seq FROM owing WHERE (seq > ((SELECT upto FROM claims) ->> its_run)::bigint) IS NOT TRUE
    )
    SELECT ARRAY(SELECT seq FROM in_use), jsonb_object_agg(its_run, jsonb_build_array(gone, lowest)) INTO spared, losses
    FROM (
        SELECT its_run, count(*) AS gone, min(seq) AS lowest FROM owing
        WHERE seq NOT IN (SELECT seq FROM in_use) GROUP BY its_run
    ) by_run;
    seqs := ARRAY(SELECT unnest(seqs) EXCEPT SELECT unnest(spared));

    FOREACH owed IN ARRAY locked LOOP
        IF (losses -> (owed.route || ':' || owed.lane) ->> 1)::bigint <= end_of_first(owed, owed.claimed) THEN
            UPDATE run SET worker = NULL, token = NULL, claimed = 0, counted = false
            WHERE route = owed.route AND lane = owed.lane;
        END IF;
    END LOOP;
    WITH gone AS (DELETE FROM dead_letter WHERE route = ANY(ARRAY(SELECT id FROM route)) AND seq = ANY(seqs) RETURNING route)
    SELECT array_agg(route) INTO dead_on FROM gone;
    PERFORM erase_last_errors(dead_on);
    WITH gone AS (DELETE FROM message WHERE seq = ANY(seqs) RETURNING id, payload_id)
    SELECT array_agg(id), array_agg(payload_id) FILTER (WHERE payload_id IS NOT NULL) INTO ids, payloads FROM gone;
    PERFORM forget(ids, seqs), release_payloads(payloads);
    PERFORM shrink(r, (losses -> (r.route || ':' || r.lane) ->> 0)::bigint) FROM unnest(locked) r
    WHERE losses ? (r.route || ':' || r.lane);
    erased := cardinality(seqs);
    busy := cardinality(spared);
END $$;
