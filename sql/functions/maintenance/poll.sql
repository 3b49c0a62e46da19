-- What a host asks in order to wake its workers.

-- `first_ready` is the position of the outbox's first row. `due_in` is the seconds until there is other
-- work: 0 for now, NULL for none in sight. `logged` grows with traffic. `took` is this call's seconds.
CREATE OR REPLACE FUNCTION {schema}.poll(
    route_ids integer[],
    OUT first_ready bigint, OUT due_in float8, OUT suspects boolean, OUT logged bigint, OUT took float8
) LANGUAGE plpgsql {pinned} SET enable_sort = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    soonest timestamptz;
BEGIN
    -- The outbox before the runs, or a message on its way from one to the other could be missed.
    first_ready := (SELECT position FROM ready_rows() LIMIT 1);
    SELECT least(
        (SELECT deliver_at FROM due_rows('infinity') LIMIT 1),
        min(moment) FILTER (WHERE caught_up_to IS NOT NULL),
        min((
            SELECT greatest(due, r.slowed_until, CASE WHEN r.rate_limit IS NOT NULL
                THEN unspent_since(r) + make_interval(secs => 1 / r.rate_limit) END)
            FROM next_due(r.id, r.epoch) due
        )) FILTER (WHERE served)
    ), coalesce(bool_or(served AND (r.slowed_until > moment) IS NOT TRUE AND EXISTS (
        SELECT FROM run WHERE route = r.id AND is_suspect(suspicion) AND due <= moment AND worker IS NULL
        ORDER BY suspicion OFFSET 0)), false)
    INTO soonest, suspects
    FROM route r, LATERAL (SELECT r.id = ANY(route_ids) AND NOT paused AS served) s;
    IF soonest IS NOT NULL THEN
        due_in := greatest(date_part('epoch', soonest - moment), 0);
    END IF;
    logged := coalesce(pg_sequence_last_value('last_seq'), 0);
    took := date_part('epoch', clock_timestamp() - moment);
END $$;

-- What `--until-empty` waits for: whether anything is left to take in, and which routes still owe something.
CREATE OR REPLACE FUNCTION {schema}.unfinished(
    route_ids integer[], OUT intake boolean, OUT reachable text[], OUT unreachable text[]
) LANGUAGE plpgsql {pinned} SET enable_sort = off AS $$
BEGIN
    SELECT EXISTS (SELECT FROM ready_rows())
        OR EXISTS (SELECT FROM due_rows(now()) OFFSET 0)
        OR EXISTS (SELECT FROM route WHERE caught_up_to IS NOT NULL),
        coalesce(array_agg(name) FILTER (WHERE unreachable_since IS NULL), '{}'),
        coalesce(array_agg(name) FILTER (WHERE unreachable_since IS NOT NULL), '{}')
    INTO intake, reachable, unreachable
    FROM route r WHERE id = ANY(route_ids) AND NOT paused
        AND EXISTS (
            SELECT FROM runs_of(r.id, r.epoch) owed WHERE due < held() AND NOT EXISTS (
                SELECT FROM tenant_limit l WHERE l.route = r.id AND l.tenant = owed.tenant AND held_until = held())
            OFFSET 0);
END $$;

-- The lowest suspicion among the due runs that only a spare worker takes, and a route that has one.
CREATE OR REPLACE FUNCTION {schema}.next_suspects(route_ids integer[], OUT route_id integer, OUT level integer)
LANGUAGE plpgsql {pinned} SET enable_sort = off AS $$
BEGIN
    SELECT r.id, s.suspicion INTO route_id, level FROM route r, LATERAL (
        SELECT suspicion, due FROM run
        WHERE route = r.id AND is_suspect(suspicion) AND due <= clock_timestamp() AND worker IS NULL
        ORDER BY suspicion, due LIMIT 1
    ) s WHERE r.id = ANY(route_ids) AND NOT paused ORDER BY s.suspicion, s.due LIMIT 1;
END $$;
