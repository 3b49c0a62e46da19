-- In the usual outbox most keys come once, and a run for each would cost more than all the rest. So a
-- message is logged as *lone* if it is its key's only one in an intake and that key is owed nothing else.
-- It goes in a range, exactly as a keyless one does.
--
-- The key's next message then finds something owed, and starts a run. No claim takes that run while the
-- lone message is owed. Nothing has to wake it, since each claim looks afresh.
-- needs: core/states

-- Where a route's first range starts, and its first of more than one position. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.range_starts(route integer, epoch integer)
RETURNS TABLE (ranges_from bigint, spans_from bigint) LANGUAGE sql STABLE AS $$
    SELECT (SELECT first_seq FROM {schema}.run r WHERE r.route = $1 AND r.epoch = $2 AND {schema}.is_range(lane) ORDER BY lane + 0 LIMIT 1),
        (SELECT first_seq FROM {schema}.run r WHERE r.route = $1 AND r.epoch = $2 AND is_span ORDER BY lane + 0 LIMIT 1)
    OFFSET 0
$$;

-- A key's lone message, if a route still owes one, with its range. Only the last message before `upto` can
-- be that. Before the first span a range is found by its lane alone, and not by a walk over all those that
-- have ended since. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.lone_before(
    route integer, epoch integer, lane bigint, upto bigint, ranges_from bigint, spans_from bigint
) RETURNS TABLE (seq bigint, range_lane bigint, due timestamptz, is_set_aside boolean) LANGUAGE sql STABLE AS $$
    SELECT latest.seq, owing.lane, owing.due, owing.size = 1 FROM (
        SELECT m.seq, m.routes FROM {schema}.message m
        WHERE m.lane = $3 AND m.seq + 0 >= $5 AND m.seq + 0 < $4 AND ($1 = ANY(m.routes) OR {schema}.in_key_order($1) = ANY(m.routes))
        ORDER BY m.seq + 0 DESC LIMIT 1
    ) latest, LATERAL (
        SELECT * FROM {schema}.run r WHERE r.route = $1 AND r.epoch = $2 AND {schema}.is_range(r.lane)
            AND r.lane + 0 BETWEEN latest.seq AND CASE WHEN latest.seq >= $6 THEN 9223372036854775807 ELSE latest.seq END
        ORDER BY r.lane + 0 LIMIT 1
    ) owing
    WHERE $1 = ANY(latest.routes) AND owing.first_seq <= latest.seq
$$;

-- One row, that says what stands in a run's way. `lone_range` is NULL for nothing, 0 for a lone message that
-- is on its way with others, and otherwise the lane of one that was set aside. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.lone_ahead(route integer, epoch integer, lane bigint, first_seq bigint)
RETURNS TABLE (lone_range bigint) LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN {schema}.is_key($3) THEN (
        SELECT CASE WHEN is_set_aside THEN range_lane ELSE 0 END
        FROM {schema}.range_starts($1, $2), {schema}.lone_before($1, $2, $3, $4, ranges_from, spans_from)) END
    OFFSET 0
$$;

-- Has a row if a route owes anything on a key, in a run or as a lone message. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.owed_on_key(route integer, epoch integer, lane bigint, ranges_from bigint, spans_from bigint)
RETURNS SETOF bigint LANGUAGE sql STABLE AS $$
    (SELECT r.first_seq FROM {schema}.run r WHERE r.route = $1 AND r.lane = $3 AND r.epoch = $2 OFFSET 0)
    UNION ALL
    SELECT seq FROM {schema}.lone_before($1, $2, $3, 9223372036854775807, $4, $5)
$$;

-- The lanes of those outbox rows that can be lone on each of their routes; NULL for none. It is one
-- statement, so a message on its way from a range to a run is seen in one of them. `audiences` has each
-- topic's routes. Runs under the settings of `intake`.
CREATE OR REPLACE FUNCTION {schema}.lone_lanes(places tid[], audiences jsonb) RETURNS bigint[] LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        WITH singles AS MATERIALIZED (
            SELECT array_agg(lane) AS lanes, CASE WHEN only_route IS NULL THEN (audiences ->> topic)::integer[]
                ELSE ARRAY[only_route] END AS routes
            FROM (
                SELECT lane_for(key, lane) AS lane, min(topic COLLATE "C") AS topic, min(only_route) AS only_route FROM outbox
                WHERE ctid = ANY(places) AND key IS NOT NULL GROUP BY 1 HAVING count(*) = 1
            ) single GROUP BY topic, only_route
        )
        SELECT array_agg(lane) FROM (SELECT unnest(lanes) AS lane FROM singles) single WHERE lane NOT IN (
            SELECT owed.lane FROM singles, unnest(routes) signed,
                LATERAL (SELECT id, epoch FROM route WHERE id = abs(signed) AND ordered OFFSET 0) r,
                range_starts(r.id, r.epoch), LATERAL (
                    SELECT lane FROM unnest(lanes) single(lane)
                    WHERE EXISTS (SELECT FROM owed_on_key(r.id, r.epoch, single.lane, ranges_from, spans_from) OFFSET 0)
                    OFFSET 0
                ) owed));
END $$;

-- Takes a key's locked run out of the way of claims while its lone message is set aside, being slow or having
-- failed. One that is not running becomes the run's first, and the run's place is returned if it may now be
-- claimed. It waits for no lock, and runs under the settings of `claim`.
CREATE OR REPLACE FUNCTION {schema}.fall_in_behind(its {schema}.route, key_lane bigint, range_lane bigint) RETURNS tid
LANGUAGE plpgsql AS $$
DECLARE
    lone {schema}.run;
    place tid;
    passed_over {schema}.run;
BEGIN
    -- The longer that it has run, the less often it is worth a look.
    UPDATE run SET due = clock_timestamp() + least(greatest((clock_timestamp() - running.due) / 8, '20 ms'), '1 s')
    FROM (
        SELECT due FROM run WHERE route = its.id AND lane = range_lane AND epoch = its.epoch AND worker IS NOT NULL OFFSET 0
    ) running WHERE route = its.id AND lane = key_lane AND epoch = its.epoch;
    IF FOUND THEN
        RETURN NULL;
    END IF;
    -- Operators change rows of the log, and look for a dead letter's run.
    IF NOT pg_try_advisory_xact_lock_shared(lock_key('routes')) THEN
        RETURN NULL;
    END IF;
    SELECT * INTO lone FROM run WHERE route = its.id AND lane = range_lane AND epoch = its.epoch
        AND size = 1 AND worker IS NULL FOR UPDATE SKIP LOCKED;
    UPDATE message SET routes = array_replace(routes, its.id, in_key_order(its.id))
    WHERE ctid = (SELECT ctid FROM message WHERE seq = lone.first_seq AND lane + 0 = key_lane FOR UPDATE SKIP LOCKED);
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    DELETE FROM run WHERE route = its.id AND lane = range_lane AND epoch = its.epoch;
    UPDATE dead_letter SET held_lane = key_lane WHERE route = its.id AND seq = lone.first_seq;
    SELECT * INTO passed_over FROM run WHERE route = its.id AND lane = key_lane AND epoch = its.epoch;
    UPDATE run SET first_seq = lone.first_seq, size = size + 1, due = lone.due, attempts = lone.attempts,
        crashes = lone.crashes, suspicion = lone.suspicion, error = lone.error, priority = lone.priority,
        tenant = lone.tenant, expires_at = least(expires_at, lone.expires_at), watched = watched OR lone.watched
    WHERE route = its.id AND lane = key_lane AND epoch = its.epoch
    RETURNING CASE WHEN due <= clock_timestamp() AND NOT is_suspect(suspicion)
        AND (priority, tenant) = (passed_over.priority, passed_over.tenant) THEN ctid END INTO place;
    RETURN place;
END $$;
