-- Pieces that `relay status` and the hosts' metrics share, so that they agree.

CREATE OR REPLACE FUNCTION {schema}.rates_start() RETURNS timestamptz LANGUAGE sql STABLE
RETURN date_bin('10 s', now(), '2000-01-01Z') - interval '20 s';

-- When a message could first have gone. A copy keeps the times of its original, which say nothing of that.
CREATE OR REPLACE FUNCTION {schema}.waiting_since(m {schema}.message) RETURNS timestamptz LANGUAGE sql IMMUTABLE AS $$
    SELECT CASE WHEN m.is_copy THEN m.taken_at ELSE least(m.taken_at, greatest(m.created_at, m.deliver_at)) END
$$;

-- 0 for no message.
CREATE OR REPLACE FUNCTION {schema}.seconds_waited(its_seq bigint) RETURNS float8 LANGUAGE plpgsql STABLE {pinned} AS $$
BEGIN
    RETURN greatest((SELECT date_part('epoch', now() - waiting_since(m)) FROM message m WHERE seq = its_seq), 0);
END $$;

-- NULL until a route has been failing for longer than one failure and a few quick retries take. A
-- route to customers has many receivers, and does not fail as a whole. A long job delivers nothing for hours,
-- so one that still saves well after the last failure counts in its place.
CREATE OR REPLACE FUNCTION {schema}.failing_since(route_id integer) RETURNS timestamptz LANGUAGE plpgsql STABLE {pinned} AS $$
BEGIN
    RETURN (
        SELECT since FROM route_failing f JOIN route r ON r.id = f.route
        WHERE f.route = route_id AND since <= now() - interval '10 s' AND NOT is_delivery_route(r.name)
            AND CASE WHEN r.definition ? 'track' THEN NOT EXISTS (
                SELECT FROM running_jobs(1000) j
                WHERE j.route = r.name AND j.updated_at > greatest(since, r.last_error_at) + interval '10 s'
            ) ELSE true END);
END $$;

-- Keys' runs that wait for a lone message which is dead or backing off. They look due until a claim comes
-- to them, and on a paused route none does. It looks at `most` lone messages of each route.
CREATE OR REPLACE FUNCTION {schema}.blocked_keys(most integer)
RETURNS TABLE (route integer, lane bigint, size bigint, due timestamptz, is_held boolean)
LANGUAGE plpgsql STABLE ROWS 100 {pinned} AS $$
BEGIN
    RETURN QUERY
    SELECT r.id, behind.lane, behind.size, behind.due, lone.due = held() FROM route r, LATERAL (
        SELECT ranges.first_seq, ranges.due FROM run ranges
        WHERE ranges.route = r.id AND ranges.epoch = r.epoch AND is_range(ranges.lane) AND ranges.due > now() AND ranges.size = 1
        ORDER BY ranges.lane + 0 LIMIT most
    ) lone, LATERAL (
        SELECT * FROM run keyed
        WHERE keyed.route = r.id AND keyed.lane = (SELECT m.lane FROM message m WHERE m.seq = lone.first_seq)
            AND keyed.first_seq > lone.first_seq AND keyed.due < held() OFFSET 0
    ) behind WHERE r.ordered;
END $$;

-- About `most` of the producers' rows that are ready in the outbox, evenly spread. Each stands for `weight`.
CREATE OR REPLACE FUNCTION {schema}.sample_outbox(most integer)
RETURNS TABLE (created_at timestamptz, topic text, weight float8) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    low bigint;
    high bigint;
    stride float8;
BEGIN
    SELECT min(position), max(position) INTO low, high FROM outbox o
    WHERE position > 0 AND (deliver_at IS NULL OR deliver_at <= o.created_at);
    stride := greatest((high - low + 1)::float8 / most, 1);
    RETURN QUERY SELECT o.created_at, o.topic, stride FROM outbox o
    WHERE (deliver_at IS NULL OR deliver_at <= o.created_at) AND only_route IS NULL AND position = ANY(ARRAY(
        SELECT low + floor((nth + random()) * stride)::bigint FROM generate_series(0, most - 1) nth));
END $$;
