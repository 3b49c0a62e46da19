-- Workers joining and beating.

-- Locks the runs of a worker, after any claim that it has under way.
CREATE OR REPLACE FUNCTION {schema}.lock_runs_of(who text) RETURNS SETOF {schema}.run
LANGUAGE plpgsql {scanning} AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtextextended(who, 0));
    RETURN QUERY SELECT * FROM run WHERE worker = who ORDER BY route, lane FOR UPDATE;
END $$;

-- Hands back a worker's runs, except those that carry one of `known_tokens`.
CREATE OR REPLACE FUNCTION {schema}.release(who text, known_tokens bigint[]) RETURNS void
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    freed run[] := ARRAY(SELECT r FROM lock_runs_of(who) r WHERE token <> ALL(known_tokens));
BEGIN
    UPDATE run SET worker = NULL, token = NULL, claimed = 0, counted = false
    WHERE ctid = ANY(ARRAY(
        SELECT place FROM unnest(freed) f, LATERAL (
            SELECT ctid AS place FROM run WHERE route = f.route AND lane = f.lane AND epoch = f.epoch OFFSET 0) r));
    PERFORM wake_tenants(array_agg(route), array_agg(tenant)) FROM unnest(freed) WHERE counted;
END $$;

-- A worker calls this on each new connection, and when its lease has lapsed. `since` changes only if
-- it was evicted in between.
CREATE OR REPLACE FUNCTION {schema}.join_relay(
    me text, my_session bigint, my_host text, my_pid integer, timeout float8,
    definitions jsonb, known_tokens bigint[], OUT route_ids jsonb, OUT since timestamptz
) LANGUAGE plpgsql {scanning} AS $$
DECLARE
    was_here boolean;
BEGIN
    PERFORM pg_advisory_xact_lock(lock_key('intake'));
    PERFORM pg_advisory_xact_lock(lock_key('routes'));
    was_here := EXISTS (SELECT FROM heartbeat WHERE worker = me);
    INSERT INTO heartbeat (worker, host, pid, routes, session, beat_at, expires_at)
    VALUES (me, my_host, my_pid, '{}', my_session, clock_timestamp(), clock_timestamp() + make_interval(secs => timeout))
    ON CONFLICT (worker) DO UPDATE
        SET session = excluded.session, beat_at = excluded.beat_at, expires_at = excluded.expires_at
        WHERE heartbeat.session < excluded.session;
    -- An abandoned call that arrives after its successor must not free what was claimed since.
    IF was_here AND FOUND THEN
        PERFORM release(me, known_tokens);
    END IF;
    route_ids := enrol(me, definitions);
    since := (SELECT started_at FROM heartbeat WHERE worker = me);
END $$;

-- Renews a host's workers, and returns every worker's last beat for the host to watch.
CREATE OR REPLACE FUNCTION {schema}.beat(workers text[], states text[], timeout float8)
RETURNS TABLE (worker text, beat_at timestamptz, its_timeout float8, route_ids integer[])
LANGUAGE plpgsql {scanning} AS $$
BEGIN
    UPDATE heartbeat h SET state = states[array_position(workers, h.worker)],
        beat_at = clock_timestamp(), expires_at = clock_timestamp() + make_interval(secs => timeout)
    WHERE h.worker = ANY(workers);
    RETURN QUERY SELECT h.worker, h.beat_at, date_part('epoch', h.expires_at - h.beat_at),
        ARRAY(SELECT id FROM route WHERE h.worker = ANY(workers) AND name IN (SELECT jsonb_object_keys(h.routes)))
    FROM heartbeat h;
END $$;
