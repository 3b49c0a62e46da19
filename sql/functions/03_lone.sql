-- In the usual outbox most keys come once, and a run for each would cost more than all the rest. So a
-- message is logged as *lone* if it is its key's only one in an intake and that key is owed nothing else.
-- It goes in a range, exactly as a keyless one does.
--
-- The key's next message then finds something owed, and starts a run. No claim takes that run while the
-- lone message is owed. Nothing has to wake it, since each claim looks afresh.

-- A route's first range that ends at or after a position. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.range_from(route integer, epoch integer, seq bigint) RETURNS SETOF {schema}.run
LANGUAGE sql STABLE AS $$
    SELECT * FROM {schema}.run r WHERE r.route = $1 AND r.epoch = $2 AND r.lane >= 0 AND r.lane + 0 >= $3
    ORDER BY r.lane + 0 LIMIT 1
$$;

-- A key's lone message, if a route still owes one, with its range. Only the last message before `upto` can
-- be that. `owed_from` is where the route's first range starts. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.lone_before(
    route integer, epoch integer, lane bigint, owed_from bigint, upto bigint
) RETURNS TABLE (seq bigint, range_lane bigint, due timestamptz, is_set_aside boolean) LANGUAGE sql STABLE AS $$
    SELECT latest.seq, owing.lane, owing.due, owing.size = 1 AND owing.worker IS NULL FROM (
        SELECT m.seq, m.routes FROM {schema}.message m
        WHERE m.lane = $3 AND m.seq + 0 >= $4 AND m.seq + 0 < $5 AND ($1 = ANY(m.routes) OR -$1 = ANY(m.routes))
        ORDER BY m.seq + 0 DESC LIMIT 1
    ) latest, {schema}.range_from($1, $2, latest.seq) owing
    WHERE $1 = ANY(latest.routes) AND owing.first_seq <= latest.seq
$$;

-- The lanes of those outbox rows that can be lone on each of their routes; NULL for none. It is one
-- statement, so a message on its way from a range to a run is seen in one of them. Runs under the settings
-- of `intake`.
CREATE OR REPLACE FUNCTION {schema}.lone_lanes(places tid[]) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        WITH single AS MATERIALIZED (
            SELECT lane_of(key) AS lane, min(topic COLLATE "C") AS topic FROM outbox
            WHERE ctid = ANY(places) AND key IS NOT NULL
            GROUP BY 1 HAVING count(*) = 1 AND max(only_route) IS NULL
        )
        SELECT array_agg(lane) FROM single WHERE lane NOT IN (
            SELECT owed.lane FROM route r, LATERAL (
                SELECT (SELECT first_seq FROM range_from(r.id, r.epoch, 0)) AS owed_from OFFSET 0
            ) ranges, LATERAL (
                SELECT lane FROM single WHERE takes(topic, r.likes, r.regexes) AND (
                    EXISTS (SELECT FROM run WHERE route = r.id AND lane = single.lane AND epoch = r.epoch OFFSET 0)
                    OR EXISTS (SELECT FROM lone_before(r.id, r.epoch, single.lane, owed_from, 9223372036854775807)))
                OFFSET 0
            ) owed WHERE r.ordered));
END $$;

-- Makes a lone message that has been set aside, as after a failure, the first of its key's locked run. That
-- run then waits as long as the message must, where claims do not come across it. Returns the run's place
-- if it may be claimed now. It waits for no lock, and runs under the settings of `claim`.
CREATE OR REPLACE FUNCTION {schema}.absorb(its {schema}.route, key_lane bigint, range_lane bigint) RETURNS tid
LANGUAGE plpgsql AS $$
DECLARE
    lone {schema}.run;
    place tid;
BEGIN
    -- Operators change rows of the log, and look for a dead letter's run.
    IF NOT pg_try_advisory_xact_lock_shared(lock_key('routes')) THEN
        RETURN NULL;
    END IF;
    SELECT * INTO lone FROM run WHERE route = its.id AND lane = range_lane AND epoch = its.epoch
        AND size = 1 AND worker IS NULL FOR UPDATE SKIP LOCKED;
    UPDATE message SET routes = array_replace(routes, its.id, -its.id)
    WHERE ctid = (SELECT ctid FROM message WHERE seq = lone.first_seq AND lane + 0 = key_lane FOR UPDATE SKIP LOCKED);
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    DELETE FROM run WHERE route = its.id AND lane = range_lane AND epoch = its.epoch;
    UPDATE dead_letter SET held_lane = key_lane WHERE route = its.id AND seq = lone.first_seq;
    UPDATE run SET first_seq = lone.first_seq, size = size + 1, due = lone.due, attempts = lone.attempts,
        crashes = lone.crashes, suspicion = lone.suspicion, error = lone.error
    WHERE route = its.id AND lane = key_lane AND epoch = its.epoch
    RETURNING CASE WHEN due <= clock_timestamp() AND suspicion < 2 THEN ctid END INTO place;
    RETURN place;
END $$;
