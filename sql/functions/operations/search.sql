-- Finding messages in a log that has no index on id, topic or time.

-- The outbox, by way of its two indexes. An outbox that once had a backlog keeps its empty pages, and a
-- plain scan would read them all. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.outbox_rows() RETURNS SETOF {schema}.outbox LANGUAGE sql STABLE AS $$
    SELECT * FROM {schema}.outbox WHERE deliver_at IS NULL OR deliver_at <= created_at
    UNION ALL
    SELECT * FROM {schema}.outbox WHERE deliver_at > created_at
$$;

-- The messages after the position returned were taken in at `moment` or later. A binary search.
CREATE OR REPLACE FUNCTION {schema}.seq_before(moment timestamptz) RETURNS bigint LANGUAGE plpgsql {pinned} AS $$
DECLARE
    low bigint := 0;
    high bigint := coalesce((SELECT max(seq) FROM message), 0);
    middle bigint;
BEGIN
    WHILE low < high LOOP
        middle := (low + high + 1) / 2;
        IF (SELECT taken_at < moment FROM message WHERE seq >= middle ORDER BY seq LIMIT 1) THEN
            low := middle;
        ELSE
            high := middle - 1;
        END IF;
    END LOOP;
    RETURN low;
END $$;

-- What `log_summary` keeps of an id: its first eight digits, which is also how a list shortens it.
CREATE OR REPLACE FUNCTION {schema}.id_mark(id uuid) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN ('x' || left(id::text, 8))::bit(32)::integer;

-- Where the part of the log starts that has no summary.
CREATE OR REPLACE FUNCTION {schema}.unsummarised() RETURNS bigint LANGUAGE sql STABLE
RETURN coalesce((SELECT (max(block) + 1) << 13 FROM {schema}.log_summary), 0);

-- One step, of a few milliseconds, of keeping `log_summary`. Returns whether another is worth taking at
-- once. The newest 130,000 or so messages are left out, since reading them is quick enough. While
-- intake is busy, all hosts together spend about 1% of the time on it, unless someone waits in a `hurry`.
CREATE OR REPLACE FUNCTION {schema}.summarise_log(hurry boolean DEFAULT false) RETURNS boolean
LANGUAGE plpgsql {pinned} SET enable_sort = off AS $$
DECLARE
    start bigint := unsummarised();
    next_block bigint := (SELECT min(seq) >> 13 FROM message WHERE seq >= start);
    newest bigint := (SELECT max(seq) FROM message);
    began timestamptz := clock_timestamp();
    lately timestamptz := began - interval '2 s';
    busy boolean;
    rested timestamptz;
BEGIN
    IF (next_block < (newest >> 13) - 16) IS NOT TRUE THEN
        DELETE FROM log_summary WHERE block = ANY(ARRAY(
            SELECT block FROM log_summary
            WHERE block < (SELECT swept_seq >> 13 FROM sweep) AND NOT EXISTS (
                SELECT FROM message WHERE seq >= block << 13 AND seq < (block + 1) << 13 OFFSET 0)
            FOR UPDATE SKIP LOCKED));
        RETURN false;
    END IF;
    busy := NOT hurry AND (SELECT taken_at > lately FROM message WHERE seq <= newest - 8192 ORDER BY seq DESC LIMIT 1);
    rested := greatest((SELECT rest_until FROM log_summary ORDER BY block DESC LIMIT 1), lately);
    IF busy AND rested > began THEN
        RETURN false;
    END IF;
    INSERT INTO log_summary
    SELECT next_block, CASE WHEN busy THEN rested + 100 * (clock_timestamp() - began) ELSE began END,
        coalesce(ids, '{}'),
        (SELECT CASE WHEN count(*) <= 200 THEN array_agg(topic) END FROM (SELECT DISTINCT unnest(topics) AS topic) t)
    FROM (
        SELECT array_agg(id_mark(id)) AS ids, array_agg(topic COLLATE "C") AS topics FROM message
        WHERE seq >= next_block << 13 AND seq < (next_block + 1) << 13
    ) whole
    ON CONFLICT DO NOTHING; -- another host was at it too
    RETURN true;
END $$;

-- The logged messages with ids between two that share their mark.
CREATE OR REPLACE FUNCTION {schema}.logged_between(low uuid, high uuid) RETURNS TABLE (its_seq bigint, its_id uuid)
LANGUAGE plpgsql STABLE {pinned} AS $$
DECLARE
    mark integer := id_mark(low);
    start bigint := unsummarised();
BEGIN
    RETURN QUERY
    SELECT seq, id FROM log_summary, LATERAL (
        SELECT seq, id FROM message WHERE seq >= block << 13 AND seq < (block + 1) << 13 AND id BETWEEN low AND high OFFSET 0
    ) m WHERE mark = ANY(ids)
    UNION ALL
    SELECT seq, id FROM message WHERE seq >= start AND id BETWEEN low AND high;
END $$;

-- Where the log has a message with this id, and copies of it.
CREATE OR REPLACE FUNCTION {schema}.seqs_of(wanted uuid) RETURNS bigint[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT its_seq FROM {schema}.logged_between(wanted, wanted))
$$;

-- A few of the ids, wherever they are, that start with the eight digits of `head` and end with `tail`.
CREATE OR REPLACE FUNCTION {schema}.ids_like(head text, tail text) RETURNS uuid[] LANGUAGE plpgsql STABLE {scanning} AS $$
DECLARE
    low uuid := rpad(head, 32, '0');
    high uuid := rpad(head, 32, 'f');
BEGIN
    RETURN ARRAY(
        SELECT DISTINCT id FROM (
            SELECT its_id AS id FROM logged_between(low, high)
            UNION ALL SELECT id FROM dead_letter WHERE id BETWEEN low AND high
            UNION ALL SELECT id FROM dropped WHERE id BETWEEN low AND high
            UNION ALL SELECT id FROM outbox_rows() WHERE id BETWEEN low AND high
        ) anywhere WHERE id::text LIKE '%' || tail ORDER BY id LIMIT 5);
END $$;

-- The newest `wanted` messages between two positions that have a key and match a topic pattern, if given.
-- It gives up after a million messages, and `reached` then says where to go on.
CREATE OR REPLACE FUNCTION {schema}.search_log(
    its_key text, likes text[], regexes text[], after_seq bigint, upto bigint, wanted integer,
    OUT seqs bigint[], OUT reached bigint
) LANGUAGE plpgsql STABLE {pinned} AS $$
DECLARE
    its_block bigint;
    blocks_read integer := 0;
BEGIN
    seqs := '{}';
    IF its_key IS NOT NULL THEN
        seqs := ARRAY(
            SELECT seq FROM unnest(lanes_of(its_key)) its_lane, LATERAL (
                SELECT seq FROM message
                WHERE lane = its_lane AND seq + 0 > after_seq AND seq + 0 <= upto AND key = its_key
                    AND (likes IS NULL OR matches(topic, likes, regexes))
                ORDER BY seq + 0 DESC LIMIT wanted
            ) newest ORDER BY seq DESC LIMIT wanted);
    END IF;
    WHILE its_key IS NULL AND cardinality(seqs) < wanted LOOP
        its_block := (SELECT max(seq) >> 13 FROM message WHERE seq > after_seq AND seq <= upto);
        EXIT WHEN its_block IS NULL;
        IF blocks_read = 128 THEN
            reached := upto;
            RETURN;
        END IF;
        IF NOT EXISTS (
            SELECT FROM log_summary WHERE block = its_block AND topics IS NOT NULL AND likes IS NOT NULL
                AND NOT EXISTS (SELECT FROM unnest(topics) topic WHERE matches(topic, likes, regexes))
        ) THEN
            blocks_read := blocks_read + 1;
            seqs := seqs || ARRAY(
                SELECT seq FROM message WHERE seq > greatest(after_seq, (its_block << 13) - 1) AND seq <= upto
                    AND (likes IS NULL OR matches(topic, likes, regexes))
                ORDER BY seq DESC LIMIT wanted - cardinality(seqs));
        END IF;
        upto := (its_block << 13) - 1;
    END LOOP;
    IF cardinality(seqs) = wanted THEN
        reached := seqs[wanted] - 1;
    END IF;
END $$;

-- The run, if any, that still owes a message to one of its `routes`. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.run_owing(signed_route integer, lane bigint, seq bigint)
RETURNS SETOF {schema}.run LANGUAGE sql STABLE AS $$
    SELECT * FROM (
        SELECT * FROM {schema}.run r WHERE r.route = abs($1) AND r.lane >= CASE WHEN $1 < 0 THEN $2 ELSE $3 END
        ORDER BY r.lane LIMIT 1
    ) r WHERE $3 BETWEEN r.first_seq AND r.last_seq AND ($1 > 0 OR r.lane = $2)
$$;

-- The last of a run's first `n` messages: with `claimed`, the last that its worker has. 0 for none.
CREATE OR REPLACE FUNCTION {schema}.end_of_first(owed {schema}.run, n integer) RETURNS bigint
LANGUAGE plpgsql STABLE {pinned} AS $$
BEGIN
    IF n = 0 THEN
        RETURN 0;
    END IF;
    RETURN (SELECT coalesce(max(seq), 0) FROM (
        SELECT seq FROM messages_of(owed.route, owed.lane, owed.first_seq, owed.last_seq) LIMIT n) head);
END $$;
