-- A route that has gained topics is owed the unrouted messages that they match, and a new one may ask for
-- history too. While there are any, the route is behind: intake passes it by, and it reads the log instead,
-- a step with each intake. So its keys keep their order, and no other route waits for it.
--
-- It gets copies. An unrouted original keeps its place in the log, for later history, and is marked as adopted.
-- needs: core/states

-- For routes that have gained topics. Needs the intake lock.
CREATE OR REPLACE FUNCTION {schema}.fall_behind(route_ids integer[]) RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    before_unrouted bigint := (SELECT min(seq) - 1 FROM message WHERE is_unrouted(routes));
    logged bigint := coalesce(pg_sequence_last_value('last_seq'), 0);
BEGIN
    -- One that is behind already goes back for the unrouted only.
    UPDATE route SET caught_up_to = least(before_unrouted, coalesce(caught_up_to, history_after)),
        missed_after = coalesce(greatest(missed_after, caught_up_to), logged),
        history_after = CASE WHEN history_after IS NOT NULL THEN greatest(history_after, caught_up_to) END
    WHERE id = ANY(route_ids) AND (before_unrouted IS NOT NULL OR history_after IS NOT NULL);
END $$;

-- The next `most` messages that routes at this point may be owed. Where only the unrouted can be, it skips the rest.
CREATE OR REPLACE FUNCTION {schema}.unread(after_seq bigint, only_unrouted_to bigint, most integer)
RETURNS TABLE (seq bigint, topic text, size integer, taken_at timestamptz, is_unrouted boolean, is_copy boolean)
LANGUAGE sql STABLE AS $$
    (SELECT seq, topic, size, taken_at, true, is_copy FROM {schema}.message
     WHERE {schema}.is_unrouted(routes) AND seq > $1 AND seq <= $2 ORDER BY seq LIMIT $3)
    UNION ALL
    (SELECT seq, topic, size, taken_at, {schema}.is_unrouted(routes), is_copy FROM {schema}.message
     WHERE seq > greatest($1, $2) ORDER BY seq LIMIT $3)
    LIMIT $3
$$;

-- One step, for the routes that are nearest to the end. Intake calls it, with its lock, and logs the `copies`.
CREATE OR REPLACE FUNCTION {schema}.catch_up(wanted integer, OUT copies tid[]) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    step CONSTANT integer := least(wanted, 1000);
    at_seq bigint;
    behind integer[];
    only_unrouted_to bigint;
    most integer;
    takers jsonb;
    upto bigint;
    is_last boolean;
    cut_at bigint;
    seqs bigint[];
    route_ids integer[];
    adopted bigint[];
BEGIN
    -- Version 1 put what a route had caught up on below all other positions.
    IF (SELECT position < 0 FROM ready_rows() LIMIT 1) OR NOT pg_try_advisory_xact_lock(lock_key('routes')) THEN
        RETURN;
    END IF;
    SELECT caught_up_to, array_agg(id), min(least(missed_after, history_after)) INTO at_seq, behind, only_unrouted_to
    FROM route WHERE caught_up_to IS NOT NULL GROUP BY caught_up_to ORDER BY caught_up_to DESC LIMIT 1;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    most := greatest(least(5 * step, 100000 / cardinality(behind)), 2 * step);

    SELECT max(last_seq), coalesce(sum(messages), 0) < most, jsonb_object_agg(topic, ARRAY(
        SELECT id FROM route WHERE id = ANY(behind) AND takes(topic, likes, regexes))::text)
    INTO upto, is_last, takers
    FROM (
        SELECT topic, max(seq) AS last_seq, count(*) AS messages FROM unread(at_seq, only_unrouted_to, most) GROUP BY topic
    ) topics;

    WITH owed AS (
        SELECT m.seq, m.topic, m.is_unrouted, r.id,
            rank() OVER so_far <= step AND (rank() OVER so_far = 1 OR sum(m.size) OVER so_far <= 8e6) AS fits
        FROM unread(at_seq, only_unrouted_to, most) m, unnest((takers ->> m.topic)::integer[]) taker,
            LATERAL (SELECT * FROM route WHERE id = taker OFFSET 0) r
        WHERE NOT m.is_copy AND (
            m.is_unrouted OR m.seq > r.missed_after OR m.seq > r.history_after AND m.taken_at >= r.history_since)
        WINDOW so_far AS (ORDER BY m.seq)
    )
    SELECT array_agg(seq ORDER BY seq, id) FILTER (WHERE fits), array_agg(id ORDER BY seq, id) FILTER (WHERE fits),
        min(seq) FILTER (WHERE NOT fits) - 1,
        -- One that a route further behind also takes is left for that route to mark.
        array_agg(seq) FILTER (WHERE fits AND is_unrouted AND NOT EXISTS (
            SELECT FROM route WHERE caught_up_to < at_seq AND takes(topic, likes, regexes)))
    INTO seqs, route_ids, cut_at, adopted FROM owed;

    IF seqs IS NOT NULL THEN
        copies := copy_messages(seqs, route_ids, true);
        UPDATE message SET routes = ARRAY[no_route()] WHERE seq = ANY(adopted);
    END IF;
    IF is_last AND cut_at IS NULL THEN
        UPDATE route SET caught_up_to = NULL, missed_after = NULL, history_after = NULL WHERE id = ANY(behind);
    ELSE
        UPDATE route SET caught_up_to = coalesce(cut_at, upto) WHERE id = ANY(behind);
    END IF;
END $$;
