-- Small pieces that the other functions share.

-- Advisory locks. The prefix keeps clear of applications' own, and the outbox of other schemas'.
CREATE OR REPLACE FUNCTION {schema}.lock_key(purpose text) RETURNS bigint LANGUAGE sql STABLE
RETURN (7497068::bigint << 40) | ({outbox}::regclass::oid::bigint << 8)
    | CASE purpose WHEN 'intake' THEN 1 WHEN 'routes' THEN 2 WHEN 'prune' THEN 3 END;

CREATE OR REPLACE FUNCTION {schema}.lane_of(key text) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN hashtextextended(key COLLATE "C", 0) | (1::bigint << 63);

-- The messages of a run between two positions, in order. The planner inlines it, so a LIMIT stops the scan.
CREATE OR REPLACE FUNCTION {schema}.messages_of(route integer, lane bigint, first_seq bigint, last_seq bigint)
RETURNS SETOF {schema}.message LANGUAGE sql STABLE AS $$
    (SELECT * FROM {schema}.message m
     WHERE ($2 >= 0 OR $3 = $4) AND m.seq BETWEEN $3 AND $4
        AND CASE WHEN $2 >= 0 THEN $1 WHEN m.lane = $2 THEN -$1 END = ANY(m.routes) ORDER BY m.seq)
    UNION ALL
    (SELECT * FROM {schema}.message m
     WHERE $2 < 0 AND $3 < $4 AND m.lane = $2 AND m.seq + 0 BETWEEN $3 AND $4
        AND -$1 = ANY(m.routes) ORDER BY m.seq + 0)
$$;

-- The highest position that a producer has drawn.
CREATE OR REPLACE FUNCTION {schema}.last_position() RETURNS bigint LANGUAGE sql
RETURN coalesce(pg_sequence_last_value({positions}), 0);

-- The outbox rows that were not delayed, in order.
CREATE OR REPLACE FUNCTION {schema}.ready_rows()
RETURNS TABLE (place tid, "position" bigint, created_at timestamptz, key text, only_route integer)
LANGUAGE sql STABLE AS $$
    SELECT ctid, position, created_at, key, only_route FROM {schema}.outbox
    WHERE (deliver_at IS NULL OR deliver_at <= created_at) AND position >= (SELECT floor FROM {schema}.outbox_floor)
    ORDER BY position
$$;

-- A route's runs, without a visit to those that ended before its present epoch.
CREATE OR REPLACE FUNCTION {schema}.runs_of(route integer, epoch integer) RETURNS SETOF {schema}.run
LANGUAGE sql STABLE AS $$
    (SELECT * FROM {schema}.run r WHERE r.route = $1 AND r.epoch = $2 AND r.suspicion < 2 ORDER BY r.due)
    UNION ALL
    (SELECT * FROM {schema}.run r WHERE r.route = $1 AND r.suspicion >= 2 AND r.epoch = $2 ORDER BY r.suspicion, r.due)
$$;

-- When an ordinary worker can next claim from a route; no row if nothing is in sight.
CREATE OR REPLACE FUNCTION {schema}.next_due(route integer, epoch integer) RETURNS SETOF timestamptz
LANGUAGE sql STABLE AS $$
    SELECT due FROM {schema}.run r
    WHERE r.route = $1 AND r.epoch = $2 AND suspicion < 2 AND due < 'infinity' AND worker IS NULL ORDER BY due LIMIT 1
$$;

-- Where the next stretch of the log ends that is small enough for one statement. NULL if there is none.
CREATE OR REPLACE FUNCTION {schema}.stretch_end(after_seq bigint, upto bigint, step integer) RETURNS bigint
LANGUAGE plpgsql {pinned} AS $$
BEGIN
    RETURN (
        SELECT max(seq) FROM (
            SELECT seq, sum(size) OVER (ORDER BY seq ROWS UNBOUNDED PRECEDING) - size AS bytes_before
            FROM message WHERE seq > after_seq AND seq <= upto ORDER BY seq LIMIT step
        ) next WHERE bytes_before < 32e6);
END $$;

-- Splits a locked, unclaimed range: its first `n` messages become a run of their own, which is returned.
CREATE OR REPLACE FUNCTION {schema}.cut(whole {schema}.run, n bigint) RETURNS {schema}.run
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    head run;
    edge bigint[];
BEGIN
    IF n >= whole.size THEN
        RETURN whole;
    ELSIF whole.size = whole.last_seq - whole.first_seq + 1 THEN
        edge := ARRAY[whole.first_seq + n - 1, whole.first_seq + n];
    ELSE
        edge := ARRAY(
            SELECT seq FROM messages_of(whole.route, whole.lane, whole.first_seq, whole.last_seq)
            OFFSET n - 1 LIMIT 2);
    END IF;
    IF cardinality(edge) < 2 THEN
        RETURN whole;
    END IF;
    UPDATE run SET first_seq = edge[2], size = size - n
    WHERE route = whole.route AND lane = whole.lane AND epoch = whole.epoch;
    INSERT INTO run (route, lane, epoch, first_seq, last_seq, size, due, attempts, crashes, suspicion, error)
    VALUES (whole.route, edge[1], whole.epoch, whole.first_seq, edge[1], n,
        whole.due - whole.size * interval '1 microsecond', -- handed back, it is first in line again
        whole.attempts, whole.crashes, whole.suspicion, whole.error)
    RETURNING * INTO head;
    RETURN head;
END $$;

-- Moves a locked, unclaimed run past its first message.
CREATE OR REPLACE FUNCTION {schema}.skip_first(owed {schema}.run) RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    next_seq bigint := (
        SELECT seq FROM messages_of(owed.route, owed.lane, owed.first_seq + 1, owed.last_seq) LIMIT 1);
BEGIN
    IF next_seq IS NULL THEN
        DELETE FROM run WHERE route = owed.route AND lane = owed.lane;
    ELSE
        UPDATE run SET first_seq = next_seq, size = greatest(size - 1, 1),
            due = CASE WHEN lane < 0 THEN clock_timestamp() ELSE least(due, clock_timestamp()) END,
            attempts = 0, crashes = 0, suspicion = 0, error = NULL
        WHERE route = owed.route AND lane = owed.lane;
    END IF;
END $$;

-- Makes the first message of a locked, unclaimed run a dead letter.
CREATE OR REPLACE FUNCTION {schema}.bury(owed {schema}.run) RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    holds boolean := (
        SELECT dead_holds_key AND (owed.lane < 0 OR ordered AND EXISTS (
            SELECT FROM message WHERE seq = owed.first_seq AND lane IS NOT NULL)) -- a lone message
        FROM route WHERE id = owed.route);
BEGIN
    INSERT INTO dead_letter (
        route, seq, held_lane, attempts, error, created_at, id, topic, key, headers, payload, payload_bytes)
    SELECT owed.route, seq, CASE WHEN holds THEN owed.lane END, owed.attempts, owed.error,
        created_at, id, topic, key, headers, payload, payload_bytes
    FROM message WHERE seq = owed.first_seq;
    IF holds AND FOUND THEN
        UPDATE run SET due = 'infinity' WHERE route = owed.route AND lane = owed.lane;
    ELSE
        PERFORM skip_first(owed);
    END IF;
END $$;
