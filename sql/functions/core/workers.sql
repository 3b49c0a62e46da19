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

-- Makes each started message of a locked run the first of a run, and returns those runs. The keys of
-- `marked` are a route and a seq. It takes one pass, since a worker may have had thousands in flight.
-- Runs under the settings of `evict`.
CREATE OR REPLACE FUNCTION {schema}.single_out(owed {schema}.run, marked jsonb) RETURNS SETOF {schema}.run
LANGUAGE plpgsql AS $$
DECLARE
    prefix text := owed.route || ' ';
    started bigint;
    earlier bigint;
BEGIN
    -- A batch may hold several messages of a key. The first stands for them all.
    IF marked ? (prefix || owed.first_seq) AND (owed.lane < 0 OR owed.first_seq = owed.last_seq) THEN
        RETURN NEXT owed;
        RETURN;
    END IF;
    SELECT seq, n - 1 INTO started, earlier FROM (
        SELECT seq, row_number() OVER () AS n
        FROM messages_of(owed.route, owed.lane, owed.first_seq, owed.last_seq) LIMIT owed.claimed
    ) in_hand WHERE marked ? (prefix || seq) LIMIT 1;
    IF started IS NULL THEN
        RETURN;
    ELSIF owed.lane < 0 THEN
        -- The earlier messages of its key were acknowledged, or it would not have started.
        RETURN QUERY UPDATE run SET first_seq = started, size = greatest(size - earlier, 1),
            attempts = 0, crashes = 0, suspicion = 0, error = NULL
        WHERE route = owed.route AND lane = owed.lane AND epoch = owed.epoch RETURNING *;
        RETURN;
    END IF;
    DELETE FROM run WHERE route = owed.route AND lane = owed.lane AND epoch = owed.epoch;
    RETURN QUERY WITH pieces AS (
        INSERT INTO run (route, lane, epoch, first_seq, last_seq, size, due, attempts, crashes, suspicion, error)
        SELECT owed.route, max(seq), owed.epoch, min(seq), max(seq), count(*),
            owed.due - (owed.last_seq - max(seq)) * interval '1 microsecond',
            owed.attempts, owed.crashes, owed.suspicion, owed.error
        FROM (
            SELECT seq, is_marked, count(*) FILTER (WHERE is_marked) OVER (ORDER BY seq) AS marks_so_far
            FROM messages_of(owed.route, owed.lane, owed.first_seq, owed.last_seq),
                LATERAL (SELECT marked ? (prefix || seq) AS is_marked) mark
        ) m GROUP BY marks_so_far, is_marked RETURNING *
    )
    SELECT * FROM pieces WHERE marked ? (prefix || first_seq);
END $$;

-- Removes a worker and frees its runs. The messages that it had started become suspects: `marked_seqs`
-- lists them, or is NULL for a vanished host, where all that it had claimed are. A lone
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
    marked jsonb;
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
        marked := (SELECT jsonb_object_agg(route || ' ' || seq, true) FROM unnest(marked_routes, marked_seqs) m(route, seq));
        suspects := ARRAY(SELECT s FROM unnest(held) h, single_out(h, marked) s WHERE marked IS NOT NULL);
    END IF;

    IF held <> '{}' THEN
        PERFORM release(who, '{}');
    END IF;
    FOREACH suspect IN ARRAY suspects LOOP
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
