-- Workers joining, beating and leaving.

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
    owed run;
BEGIN
    FOR owed IN SELECT * FROM lock_runs_of(who) WHERE token <> ALL(known_tokens) LOOP
        UPDATE run SET worker = NULL, token = NULL, claimed = 0 WHERE route = owed.route AND lane = owed.lane;
    END LOOP;
END $$;

-- A worker calls this on each new connection, and when its lease has lapsed. `since` changes only if
-- it was evicted in between.
CREATE OR REPLACE FUNCTION {schema}.join_relay(
    me text, my_session bigint, my_host text, my_pid integer, timeout float8,
    definitions jsonb, registered boolean, known_tokens bigint[], OUT route_ids jsonb, OUT since timestamptz
) LANGUAGE plpgsql {scanning} AS $$
DECLARE
    mine jsonb := (SELECT coalesce(jsonb_object_agg(d ->> 'name', d -> 'topics'), '{}') FROM jsonb_array_elements(definitions) d);
    was_here boolean;
BEGIN
    PERFORM pg_advisory_xact_lock(lock_key('intake'));
    PERFORM pg_advisory_xact_lock(lock_key('routes'));
    was_here := EXISTS (SELECT FROM heartbeat WHERE worker = me);
    INSERT INTO heartbeat (worker, host, pid, routes, session, beat_at, expires_at)
    VALUES (me, my_host, my_pid, mine, my_session, clock_timestamp(), clock_timestamp() + make_interval(secs => timeout))
    ON CONFLICT (worker) DO UPDATE
        SET session = excluded.session, beat_at = excluded.beat_at, expires_at = excluded.expires_at
        WHERE heartbeat.session < excluded.session;
    -- An abandoned call that arrives after its successor must not free what was claimed since.
    IF was_here AND FOUND THEN
        PERFORM release(me, known_tokens);
    END IF;
    -- Coming back is no reason to overrule a newer registration.
    PERFORM register(coalesce((
        SELECT jsonb_agg(d) FROM jsonb_array_elements(definitions) d
        WHERE NOT registered OR d ->> 'name' NOT IN (SELECT name FROM route)), '[]'), me);
    route_ids := (SELECT coalesce(jsonb_object_agg(name, id), '{}') FROM route WHERE mine ? name);
    since := (SELECT started_at FROM heartbeat WHERE worker = me);
END $$;

-- Makes a started message the first of its run, and returns that run, unless the worker had settled it.
CREATE OR REPLACE FUNCTION {schema}.single_out(who text, route_id integer, started bigint) RETURNS {schema}.run
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    key_lane bigint := (SELECT lane FROM message WHERE seq = started AND -route_id = ANY(routes));
    owed run;
    earlier bigint;
BEGIN
    SELECT * INTO owed FROM run WHERE route = route_id AND lane >= coalesce(key_lane, started) ORDER BY lane LIMIT 1;
    IF (owed.worker = who AND started BETWEEN owed.first_seq AND owed.last_seq
        AND CASE WHEN key_lane IS NULL THEN owed.lane >= 0 ELSE owed.lane = key_lane END) IS NOT TRUE THEN
        RETURN NULL;
    END IF;
    earlier := (SELECT count(*) FROM messages_of(route_id, owed.lane, owed.first_seq, started - 1));
    IF owed.lane < 0 THEN
        -- The earlier messages of its key were acknowledged, or it would not have started.
        IF earlier > 0 THEN
            UPDATE run SET first_seq = started, size = greatest(size - earlier, 1),
                attempts = 0, crashes = 0, suspicion = 0, error = NULL
            WHERE route = route_id AND lane = owed.lane RETURNING * INTO owed;
        END IF;
        RETURN owed;
    END IF;
    IF earlier > 0 THEN
        PERFORM cut(owed, earlier);
        SELECT * INTO owed FROM run WHERE route = route_id AND lane = owed.lane;
    END IF;
    RETURN cut(owed, 1);
END $$;

-- Removes a worker and frees its runs. The messages that it had started become suspects: `marked_seqs`
-- lists them, lowest first, or is NULL for a vanished host, where all that it had claimed are. A lone
-- suspect is charged with `cause`, and the third charge makes it a dead letter.
--
-- `last_beat` is given for another host's worker, which is spared if it has beaten since.
CREATE OR REPLACE FUNCTION {schema}.evict(
    who text, last_beat timestamptz, marked_routes integer[], marked_seqs bigint[], cause text,
    OUT evicted boolean, OUT dead_letter_id uuid
) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    held run[];
    suspects run[];
    suspect run;
    alone boolean;
BEGIN
    PERFORM pg_advisory_xact_lock(lock_key('routes'));
    DELETE FROM heartbeat WHERE worker = who AND beat_at = coalesce(last_beat, beat_at);
    evicted := FOUND;
    IF NOT evicted THEN
        RETURN;
    END IF;
    held := ARRAY(SELECT r FROM lock_runs_of(who) r);

    IF marked_seqs IS NULL THEN
        suspects := held;
        -- A host vanishes for many reasons, so only a message already under suspicion is charged.
        alone := cardinality(held) = 1 AND (held[1]).claimed = 1 AND (held[1]).suspicion >= 2;
    ELSE
        alone := cardinality(marked_seqs) = 1;
        FOR i IN 1..cardinality(marked_seqs) LOOP
            -- A batch may hold several messages of a key. The first stands for them all.
            CONTINUE WHEN EXISTS (
                SELECT FROM unnest(suspects) s WHERE s.route = marked_routes[i] AND s.lane < 0
                    AND s.lane = (SELECT lane FROM message WHERE seq = marked_seqs[i] AND -marked_routes[i] = ANY(routes)));
            suspect := single_out(who, marked_routes[i], marked_seqs[i]);
            CONTINUE WHEN suspect.lane IS NULL;
            suspects := suspects || suspect;
        END LOOP;
    END IF;

    IF held <> '{}' THEN
        PERFORM release(who, '{}');
    END IF;
    FOREACH suspect IN ARRAY coalesce(suspects, '{}') LOOP
        UPDATE run SET suspicion = least(suspicion + 1, 100), attempts = attempts + alone::integer,
            crashes = crashes + alone::integer, error = CASE WHEN alone THEN cause ELSE error END
        WHERE route = suspect.route AND lane = suspect.lane RETURNING * INTO suspect;
        IF alone AND suspect.crashes >= 3 THEN
            PERFORM bury(suspect);
            dead_letter_id := (SELECT id FROM message WHERE seq = suspect.first_seq);
        END IF;
    END LOOP;

    -- Its idea of a route's topics gives way to that of a worker that stays.
    UPDATE route SET (topics, registered_by) = (
        SELECT ARRAY(SELECT jsonb_array_elements_text(routes -> name)), worker FROM heartbeat
        WHERE routes ? name ORDER BY started_at DESC LIMIT 1)
    WHERE registered_by = who AND EXISTS (SELECT FROM heartbeat WHERE routes ? name);
    PERFORM refresh_routes();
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
        ARRAY(SELECT id FROM route WHERE h.worker = ANY(workers) AND h.routes ? name)
    FROM heartbeat h;
END $$;
