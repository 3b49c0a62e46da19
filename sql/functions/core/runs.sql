-- Small pieces that the other functions share.
-- needs: core/floors core/states

-- Advisory locks. The prefix keeps clear of applications' own, and the outbox of other schemas'.
CREATE OR REPLACE FUNCTION {schema}.lock_key(purpose text) RETURNS bigint LANGUAGE sql STABLE
RETURN (7497068::bigint << 40) | ({outbox}::regclass::oid::bigint << 8)
    | CASE purpose WHEN 'intake' THEN 1 WHEN 'routes' THEN 2 WHEN 'prune' THEN 3 END;

-- The messages of a run between two positions, in order. The planner inlines it, so a LIMIT stops the scan.
CREATE OR REPLACE FUNCTION {schema}.messages_of(route integer, lane bigint, first_seq bigint, last_seq bigint)
RETURNS SETOF {schema}.message LANGUAGE sql STABLE AS $$
    (SELECT * FROM {schema}.message m
     WHERE ({schema}.is_range($2) OR $3 = $4) AND m.seq BETWEEN $3 AND $4
        AND CASE WHEN {schema}.is_range($2) THEN $1 WHEN m.lane = $2 THEN {schema}.in_key_order($1) END = ANY(m.routes)
     ORDER BY m.seq)
    UNION ALL
    (SELECT * FROM {schema}.message m
     WHERE {schema}.is_key($2) AND $3 < $4 AND m.lane = $2 AND m.seq + 0 BETWEEN $3 AND $4
        AND {schema}.in_key_order($1) = ANY(m.routes) ORDER BY m.seq + 0)
$$;

-- The lanes in which the log may have messages of a key.
CREATE OR REPLACE FUNCTION {schema}.lanes_of(its_key text) RETURNS bigint[] LANGUAGE plpgsql STABLE {pinned} AS $$
BEGIN
    RETURN ARRAY(
        WITH RECURSIVE lanes(lane) AS (
            SELECT min(lane) FROM message WHERE lane BETWEEN lane_of(its_key) & ~65535 AND lane_of(its_key) | 65535
            UNION ALL
            SELECT (SELECT min(m.lane) FROM message m WHERE m.lane > lanes.lane AND m.lane <= lanes.lane | 65535)
            FROM lanes WHERE lane IS NOT NULL
        )
        SELECT lane FROM lanes WHERE lane IS NOT NULL);
END $$;

-- What a run becomes when it moves on to its first message from `from_seq`; `seq` is NULL if it has none.
-- A message with no tenant leaves its key's as it was. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.next_head(route integer, lane bigint, from_seq bigint, last_seq bigint, tenant text)
RETURNS TABLE (seq bigint, priority smallint, tenant text) LANGUAGE sql STABLE AS $$
    SELECT m.seq, coalesce(m.priority, 0::smallint), coalesce(nullif({schema}.tenant_in(m.headers), ''), $5)
    FROM (SELECT) always LEFT JOIN (SELECT * FROM {schema}.messages_of($1, $2, $3, $4) LIMIT 1) m ON true
$$;

-- The highest position that a producer has drawn.
CREATE OR REPLACE FUNCTION {schema}.last_position() RETURNS bigint LANGUAGE sql
RETURN coalesce(pg_sequence_last_value({positions}), 0);

-- The outbox rows that were not delayed, in order.
CREATE OR REPLACE FUNCTION {schema}.ready_rows()
RETURNS TABLE (place tid, "position" bigint, created_at timestamptz, key text, only_route integer)
LANGUAGE sql STABLE AS $$
    SELECT ctid, position, created_at, key, only_route FROM {schema}.outbox
    WHERE {schema}.is_prompt(deliver_at, created_at) AND position >= (SELECT ready FROM {schema}.floors())
    ORDER BY position
$$;

-- The delayed rows that have come due, in order.
CREATE OR REPLACE FUNCTION {schema}.due_rows(moment timestamptz)
RETURNS TABLE (place tid, "position" bigint, deliver_at timestamptz, key text) LANGUAGE sql STABLE AS $$
    SELECT ctid, position, deliver_at, key FROM {schema}.outbox
    WHERE {schema}.is_delayed(deliver_at, created_at) AND deliver_at BETWEEN (SELECT delayed FROM {schema}.floors()) AND $1
    ORDER BY deliver_at, position
$$;

-- A route's runs, without a visit to those that ended before its present epoch.
CREATE OR REPLACE FUNCTION {schema}.runs_of(route integer, epoch integer) RETURNS SETOF {schema}.run
LANGUAGE sql STABLE AS $$
    (SELECT * FROM {schema}.run r WHERE r.route = $1 AND r.epoch = $2 AND NOT {schema}.is_suspect(r.suspicion)
     ORDER BY r.priority, r.tenant, r.due)
    UNION ALL
    (SELECT * FROM {schema}.run r WHERE r.route = $1 AND {schema}.is_suspect(r.suspicion) AND r.epoch = $2
     ORDER BY r.suspicion, r.due)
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

-- Splits a locked, unclaimed range: its first `n` messages become a run of their own, whose place is returned.
-- Runs under the settings of `claim`.
CREATE OR REPLACE FUNCTION {schema}.cut(place tid, n bigint) RETURNS tid LANGUAGE plpgsql AS $$
DECLARE
    head {schema}.run;
    edge bigint[];
BEGIN
    SELECT * INTO head FROM run WHERE ctid = place;
    IF head.size = head.last_seq - head.first_seq + 1 THEN
        edge := ARRAY[head.first_seq + n - 1, head.first_seq + n];
    ELSE
        edge := ARRAY(SELECT seq FROM messages_of(head.route, head.lane, head.first_seq, head.last_seq) OFFSET n - 1 LIMIT 2);
    END IF;
    IF cardinality(edge) < 2 THEN
        RETURN place;
    END IF;
    UPDATE run SET first_seq = edge[2], size = size - n WHERE ctid = place;
    INSERT INTO run (route, lane, first_seq, last_seq, size, due, {inherited})
    SELECT route, edge[1], first_seq, edge[1], n,
        due - size * interval '1 microsecond', -- handed back, it is first in line again
        {inherited}
    FROM (SELECT head.*) whole RETURNING ctid INTO place;
    RETURN place;
END $$;

-- Moves a locked, unclaimed run past its first message.
CREATE OR REPLACE FUNCTION {schema}.skip_first(owed {schema}.run) RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    head record;
BEGIN
    SELECT * INTO head FROM next_head(owed.route, owed.lane, owed.first_seq + 1, owed.last_seq, owed.tenant);
    IF head.seq IS NULL THEN
        DELETE FROM run WHERE route = owed.route AND lane = owed.lane AND epoch = owed.epoch;
    ELSE
        UPDATE run SET first_seq = head.seq, priority = head.priority, tenant = head.tenant, size = greatest(size - 1, 1),
            due = CASE WHEN is_key(lane) THEN clock_timestamp() ELSE least(due, clock_timestamp()) END,
            attempts = 0, crashes = 0, suspicion = 0, error = NULL
        WHERE route = owed.route AND lane = owed.lane AND epoch = owed.epoch;
    END IF;
END $$;
