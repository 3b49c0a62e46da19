-- Reading the record of how messages ended, and keeping it small.

-- What has become of a logged message on a route. NULL if the route never had it, or it has left the log.
-- Version 1 did not keep why a message was dropped, so for its messages this may be just 'dropped'.
CREATE OR REPLACE FUNCTION {schema}.fate(route_id integer, its_seq bigint) RETURNS text LANGUAGE plpgsql STABLE {pinned} AS $$
DECLARE
    m record;
    owed run;
BEGIN
    IF EXISTS (SELECT FROM dead_letter WHERE route = route_id AND seq = its_seq) THEN
        RETURN 'dead';
    END IF;
    SELECT id, lane, signed INTO m FROM message, unnest(routes) signed
    WHERE seq = its_seq AND signed IN (route_id, in_key_order(route_id), withdrawn_from(route_id));
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF m.signed = withdrawn_from(route_id) THEN
        RETURN coalesce((SELECT how FROM dropped WHERE id = m.id AND route = route_id AND seq = its_seq LIMIT 1), 'dropped');
    END IF;
    SELECT * INTO owed FROM run_owing(m.signed, m.lane, its_seq);
    IF NOT FOUND THEN
        RETURN 'delivered';
    END IF;
    RETURN CASE WHEN its_seq <= end_of_first(owed, owed.claimed) THEN 'running' ELSE 'waiting' END;
END $$;

-- When a route's delivery of a message was recorded. NULL if that is not known.
CREATE OR REPLACE FUNCTION {schema}.delivered_at(route_id integer, its_seq bigint) RETURNS timestamptz
LANGUAGE plpgsql STABLE {pinned} AS $$
DECLARE
    key_lane bigint := (SELECT lane FROM message WHERE seq = its_seq AND in_key_order(route_id) = ANY(routes));
BEGIN
    RETURN (
        SELECT at FROM (SELECT * FROM delivery WHERE last_seq >= its_seq ORDER BY last_seq LIMIT 100000) later
        WHERE route = route_id AND first_seq <= its_seq AND (its_seq = ANY(but_for)) IS NOT TRUE AND EXISTS (
            SELECT FROM unnest(lanes, firsts, lasts) s(lane, first, last)
            WHERE its_seq BETWEEN first AND last AND coalesce(lane = key_lane, is_range(lane)))
        LIMIT 1);
END $$;

-- One step of retention for the records. Returns whether another is worth taking at once.
CREATE OR REPLACE FUNCTION {schema}.prune_records(keep_seconds float8, step integer) RETURNS boolean
LANGUAGE plpgsql {pinned} SET enable_sort = off AS $$
DECLARE
    most_attempts CONSTANT integer := 100000;
    too_old timestamptz := now() - make_interval(secs => least(keep_seconds, 1e10));
    swept bigint := (SELECT swept_seq FROM sweep);
    upto timestamptz;
    deleted integer;
    most_deleted integer := 0;
BEGIN
    DELETE FROM delivery WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM delivery WHERE last_seq <= swept ORDER BY last_seq LIMIT step FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS most_deleted = ROW_COUNT;

    -- Drops go with the log's history, even where its size cuts that short, but stay an hour to be seen.
    upto := least(now() - interval '1 hour', greatest(too_old,
        (SELECT taken_at FROM message WHERE seq > swept AND swept > 0 ORDER BY seq LIMIT 1)));
    DELETE FROM dropped WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM dropped WHERE at < upto ORDER BY at LIMIT step FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    most_deleted := greatest(most_deleted, deleted);

    upto := greatest(too_old, (SELECT at FROM attempt ORDER BY at DESC OFFSET most_attempts LIMIT 1));
    DELETE FROM attempt WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM attempt WHERE at <= upto ORDER BY at LIMIT step FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
    most_deleted := greatest(most_deleted, deleted, release_dropped_payloads(step / 50 + 1) * 50); -- they may be large

    WITH folded AS (
        DELETE FROM drop_count WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM drop_count WHERE (route, how) IN (SELECT route, how FROM drop_count GROUP BY 1, 2 HAVING count(*) > 1) IS TRUE
            FOR UPDATE SKIP LOCKED))
        RETURNING *
    )
    INSERT INTO drop_count (route, how, at, messages) SELECT route, how, max(at), sum(messages) FROM folded GROUP BY 1, 2;
    RETURN most_deleted >= step;
END $$;
