-- Freeing the runs of a worker that has died, and finding out which message killed it.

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
    IF marked ? (prefix || owed.first_seq) AND (is_key(owed.lane) OR owed.first_seq = owed.last_seq) THEN
        RETURN NEXT owed;
        RETURN;
    END IF;
    SELECT seq, n - 1 INTO started, earlier FROM (
        SELECT seq, row_number() OVER () AS n
        FROM messages_of(owed.route, owed.lane, owed.first_seq, owed.last_seq) LIMIT owed.claimed
    ) in_hand WHERE marked ? (prefix || seq) LIMIT 1;
    IF started IS NULL THEN
        RETURN;
    ELSIF is_key(owed.lane) THEN
        -- The earlier messages of its key were acknowledged, or it would not have started.
        PERFORM record_deliveries(ARRAY[owed.route], ARRAY[owed.lane], ARRAY[owed.first_seq], ARRAY[started - 1], NULL, owed.watched);
        RETURN QUERY UPDATE run SET first_seq = started, size = greatest(size - earlier, 1),
            attempts = 0, crashes = 0, suspicion = 0, error = NULL
        WHERE route = owed.route AND lane = owed.lane AND epoch = owed.epoch RETURNING *;
        RETURN;
    END IF;
    DELETE FROM run WHERE route = owed.route AND lane = owed.lane AND epoch = owed.epoch;
    RETURN QUERY WITH pieces AS (
        INSERT INTO run (route, lane, first_seq, last_seq, size, due, worker, token, {inherited})
        SELECT route, piece.last_seq, piece.first_seq, piece.last_seq, piece.size,
            due - (whole.last_seq - piece.last_seq) * interval '1 microsecond', worker, token, {inherited}
        FROM (SELECT owed.*) whole, (
            SELECT min(seq) AS first_seq, max(seq) AS last_seq, count(*) AS size FROM (
                SELECT seq, is_marked, count(*) FILTER (WHERE is_marked) OVER (ORDER BY seq) AS marks_so_far
                FROM messages_of(owed.route, owed.lane, owed.first_seq, owed.last_seq),
                    LATERAL (SELECT marked ? (prefix || seq) AS is_marked) mark
            ) m GROUP BY marks_so_far, is_marked
        ) piece RETURNING *
    )
    SELECT * FROM pieces WHERE marked ? (prefix || first_seq);
END $$;

-- Removes a worker and frees its runs. The messages that it had started become suspects: `marked_seqs`
-- lists them, or is NULL for a vanished host, where all that it had claimed are. A lone
-- suspect is charged with `cause`, and the third charge makes it a dead letter. If it ran past its timeout,
-- `most_attempts` is its route's `max_attempts`, and reaching that does so too.
--
-- `last_beat` is given for another host's worker, which is spared if it has beaten since.
CREATE OR REPLACE FUNCTION {schema}.evict(
    who text, last_beat timestamptz, marked_routes integer[], marked_seqs bigint[], cause text,
    most_attempts integer DEFAULT NULL,
    OUT evicted boolean, OUT dead_letter_id uuid
) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    claims run[];
    suspects run[];
    suspect run;
    marked jsonb;
    alone boolean;
    its_host text;
BEGIN
    PERFORM pg_advisory_xact_lock(lock_key('routes'));
    DELETE FROM heartbeat WHERE worker = who AND beat_at = coalesce(last_beat, beat_at) RETURNING host INTO its_host;
    evicted := FOUND;
    IF NOT evicted THEN
        RETURN;
    END IF;
    claims := ARRAY(SELECT r FROM lock_runs_of(who) r);

    IF marked_seqs IS NULL THEN
        suspects := claims;
        -- A host vanishes for many reasons, so only a message already under suspicion is charged.
        alone := cardinality(claims) = 1 AND (claims[1]).claimed = 1 AND is_suspect((claims[1]).suspicion);
    ELSE
        alone := cardinality(marked_seqs) = 1;
        marked := (SELECT jsonb_object_agg(route || ' ' || seq, true) FROM unnest(marked_routes, marked_seqs) m(route, seq));
        suspects := ARRAY(SELECT s FROM unnest(claims) h, single_out(h, marked) s WHERE marked IS NOT NULL);
    END IF;

    IF claims <> '{}' THEN
        PERFORM release(who, '{}');
    END IF;
    FOREACH suspect IN ARRAY suspects LOOP
        UPDATE run SET suspicion = least(suspicion + 1, 100), attempts = attempts + alone::integer,
            crashes = crashes + alone::integer, error = CASE WHEN alone THEN cause ELSE error END
        WHERE route = suspect.route AND lane = suspect.lane RETURNING * INTO suspect;
        CONTINUE WHEN NOT alone;
        PERFORM record_attempts_of(who, its_host, json_build_array(json_build_object(
            'nth', 1, 'seq', suspect.first_seq, 'attempts', suspect.attempts, 'error', cause)), ARRAY[suspect.route]);
        IF suspect.crashes >= 3 OR suspect.attempts >= most_attempts THEN
            PERFORM bury(suspect, CASE WHEN most_attempts IS NULL THEN 'killed its worker' ELSE 'ran past its timeout' END);
            dead_letter_id := (SELECT id FROM message WHERE seq = suspect.first_seq);
        END IF;
    END LOOP;

    PERFORM refresh_routes();
END $$;
