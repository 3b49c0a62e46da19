-- Messages that have expired or been cancelled. A claim drops those that it would have taken, so none of
-- them starts. A sweep drops the rest, whose route may be paused, backing off or at its limit.
-- needs: core/runs

-- Asks that no route starts a logged message again, and returns whether any still owed it. It locks
-- nothing, so it is safe in an application's transaction, and takes effect when that commits.
CREATE OR REPLACE FUNCTION {schema}.cancel_message(its_seq bigint) RETURNS boolean LANGUAGE plpgsql {pinned} AS $$
BEGIN
    INSERT INTO cancellation (route, seq)
    SELECT owed.route, seq FROM message m, unnest(m.routes) signed, run_owing(signed, m.lane, m.seq) owed
    WHERE seq = its_seq AND NOT (owed.due = held() AND owed.first_seq = seq)
    UNION ALL
    SELECT no_route(), seq FROM message WHERE seq = its_seq AND is_unrouted(routes) IS TRUE;
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION {schema}.is_cancelled(its_seq bigint) RETURNS boolean LANGUAGE plpgsql STABLE {pinned} AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM message m WHERE seq = its_seq AND (
            EXISTS (SELECT FROM unnest(routes || no_route()) signed, cancellation c WHERE c.route = abs(signed) AND c.seq = its_seq)
            OR EXISTS (SELECT FROM dropped d WHERE d.id = m.id AND d.seq = its_seq AND how = 'cancelled')));
END $$;

-- The messages of a run that are not to start: all that were cancelled, and those of the first `reach` that
-- have expired. A dead letter is neither. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.unwanted(route integer, lane bigint, from_seq bigint, last_seq bigint, reach bigint, moment timestamptz)
RETURNS TABLE (seq bigint, how text) LANGUAGE sql STABLE AS $$
    SELECT c.seq, 'cancelled' FROM {schema}.cancellation c
    WHERE c.route = $1 AND c.seq BETWEEN $3 AND $4 AND EXISTS (SELECT FROM {schema}.messages_of($1, $2, c.seq, c.seq) OFFSET 0)
    UNION ALL
    SELECT m.seq, 'expired' FROM (SELECT * FROM {schema}.messages_of($1, $2, $3, $4) LIMIT $5) m WHERE m.expires_at <= $6
$$;

-- Drops what is unwanted from a locked, unclaimed run, and returns how many. It waits for no lock, and returns
-- NULL if one was in the way.
CREATE OR REPLACE FUNCTION {schema}.weed(owed {schema}.run, reach bigint) RETURNS integer LANGUAGE plpgsql {pinned} AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    from_seq bigint := owed.first_seq + (owed.due = held())::integer;
    seqs bigint[];
    cancelled bigint[];
    expired bigint[];
BEGIN
    SELECT coalesce(array_agg(seq), '{}'), array_agg(seq) FILTER (WHERE how = 'cancelled'), array_agg(seq) FILTER (WHERE how = 'expired')
    INTO seqs, cancelled, expired
    FROM (SELECT seq, min(how) AS how FROM unwanted(owed.route, owed.lane, from_seq, owed.last_seq, reach, moment) GROUP BY seq) u;
    IF seqs <> '{}' THEN
        -- Operators change rows of the log, and so may another route's claim.
        IF NOT pg_try_advisory_xact_lock_shared(lock_key('routes')) OR cardinality(seqs) > (
            SELECT count(*) FROM (SELECT FROM message WHERE seq = ANY(seqs) FOR UPDATE SKIP LOCKED) mine)
        THEN
            RETURN NULL;
        END IF;
        PERFORM drop_messages(owed.route, cancelled, 'cancelled'), drop_messages(owed.route, expired, 'expired');
        DELETE FROM cancellation WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM cancellation WHERE route = owed.route AND seq = ANY(cancelled) FOR UPDATE SKIP LOCKED));
        PERFORM shrink(owed, cardinality(seqs));
    END IF;
    -- What lies beyond the reach is looked at later.
    UPDATE run SET expires_at = (
        SELECT least(min(m.expires_at), CASE WHEN count(*) = reach THEN moment + interval '5 s' END)
        FROM (SELECT * FROM messages_of(route, lane, from_seq, last_seq) LIMIT reach) m)
    WHERE route = owed.route AND lane = owed.lane AND epoch = owed.epoch AND expires_at IS NOT NULL;
    RETURN cardinality(seqs);
END $$;

-- Sees that the first `n` messages of a locked run are wanted. Returns its place and size, or NULL if this
-- claim is to pass it by. Runs under the settings of `claim`.
CREATE OR REPLACE FUNCTION {schema}.weed_for_claim(INOUT place tid, n bigint, OUT messages bigint) LANGUAGE plpgsql AS $$
DECLARE
    step CONSTANT integer := 2000;
    moment timestamptz := clock_timestamp();
    owed {schema}.run;
BEGIN
    SELECT * INTO owed FROM run WHERE ctid = place;
    messages := owed.size;
    IF NOT EXISTS (SELECT FROM unwanted(owed.route, owed.lane, owed.first_seq, owed.last_seq, n, moment)) THEN
        RETURN;
    ELSIF weed(owed, n + step) <= step THEN
        SELECT ctid, size INTO place, messages FROM run WHERE route = owed.route AND lane = owed.lane AND epoch = owed.epoch
            AND ((priority, tenant, suspicion) = (owed.priority, owed.tenant, owed.suspicion)) IS TRUE;
    ELSE
        place := NULL;
    END IF;
END $$;

-- Drops a cancelled message that had no route. If a route has adopted it since, its copies are cancelled.
CREATE OR REPLACE FUNCTION {schema}.cancel_unrouted(its_seq bigint) RETURNS void LANGUAGE plpgsql {pinned} AS $$
BEGIN
    PERFORM cancel_message(copy) FROM message, unnest(seqs_of(id)) copy
    WHERE seq = its_seq AND NOT is_unrouted(routes) AND copy > its_seq;
    PERFORM drop_messages(no_route(), ARRAY[its_seq], 'cancelled');
    DELETE FROM cancellation WHERE route = no_route() AND seq = its_seq;
END $$;

-- One step, of about `step` messages. Returns whether another is worth taking at once.
CREATE OR REPLACE FUNCTION {schema}.sweep_unwanted(step integer) RETURNS boolean
LANGUAGE plpgsql {pinned} SET enable_sort = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    budget integer := step;
    next record;
    owed run;
BEGIN
    FOR next IN
        SELECT c.route, c.seq, owing.lane FROM (SELECT DISTINCT route, seq FROM cancellation ORDER BY 1, 2) c LEFT JOIN LATERAL (
            SELECT o.lane FROM message m, unnest(m.routes) signed, run_owing(signed, m.lane, m.seq) o
            WHERE m.seq = c.seq AND abs(signed) = c.route AND NOT (o.due = held() AND o.first_seq = c.seq) OFFSET 0
        ) owing ON true
        UNION ALL
        SELECT r.id, NULL, lane FROM route r, LATERAL (
            SELECT lane FROM run WHERE route = r.id AND epoch = r.epoch AND expires_at <= moment AND worker IS NULL
            ORDER BY expires_at LIMIT step) expiring
    LOOP
        IF next.route = no_route() THEN
            -- Catching up takes this lock.
            CONTINUE WHEN NOT pg_try_advisory_xact_lock(lock_key('routes'));
            PERFORM cancel_unrouted(next.seq) WHERE EXISTS (SELECT FROM cancellation WHERE route = next.route AND seq = next.seq);
            budget := budget - 20;
        ELSIF next.lane IS NULL THEN -- it has ended some other way
            CONTINUE WHEN EXISTS (SELECT FROM route WHERE caught_up_to < next.seq); -- which must not be given it
            DELETE FROM cancellation WHERE ctid = ANY(ARRAY(
                SELECT ctid FROM cancellation WHERE route = next.route AND seq = next.seq FOR UPDATE SKIP LOCKED));
            budget := budget - 1;
        ELSE
            SELECT * INTO owed FROM run WHERE route = next.route AND lane = next.lane
                AND epoch = (SELECT epoch FROM route WHERE id = next.route) AND worker IS NULL FOR UPDATE SKIP LOCKED;
            CONTINUE WHEN NOT FOUND;
            budget := budget - coalesce(weed(owed, step) + 10, 0); -- a run costs as much as several messages
        END IF;
        IF budget <= 0 THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END $$;
