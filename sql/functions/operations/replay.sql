-- Replay puts copies of history in the outbox, for one route alone. A run is never rewound.
-- needs: core/routes core/runs core/states operations/search

-- What a replay sends: originals that match the route, unless it still owes them or has them as dead
-- letters. No run of the route starts before `owed_from`. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.replayable(
    route_id integer, after_seq bigint, upto bigint, owed_from bigint, topic_likes text[], topic_regexes text[], its_key text
) RETURNS SETOF {schema}.message LANGUAGE sql STABLE AS $$
    SELECT * FROM {schema}.message m
    WHERE m.seq > $2 AND m.seq <= $3 AND NOT m.is_copy AND NOT {schema}.is_unrouted(m.routes)
        AND (m.topic LIKE ANY((SELECT likes FROM {schema}.route WHERE id = $1)::text[])
            OR m.topic ~ ANY((SELECT regexes FROM {schema}.route WHERE id = $1)::text[]))
        AND (NOT m.topic ^@ ANY(ARRAY(SELECT prefix FROM {schema}.reserved_prefix))
            OR (SELECT {schema}.takes(m.topic, r.likes, r.regexes) FROM {schema}.route r WHERE r.id = $1))
        AND ($5 IS NULL OR {schema}.matches(m.topic, $5, $6))
        AND ($7 IS NULL OR (m.lane = ANY({schema}.lanes_of($7)) AND m.key = $7))
        AND (m.seq < $4 OR NOT EXISTS (
            SELECT FROM unnest(m.routes) signed, {schema}.run_owing(signed, m.lane, m.seq) WHERE abs(signed) = $1))
        AND NOT EXISTS (SELECT FROM {schema}.dead_letter d WHERE d.id = m.id AND d.route = $1)
$$;

-- Copies up to `wanted` messages after `at_seq`, and moves that on. It is NULL when there are no more.
CREATE OR REPLACE FUNCTION {schema}.replay_step(
    route_id integer, INOUT at_seq bigint, upto bigint, owed_from bigint, topic_likes text[], topic_regexes text[],
    its_key text, wanted integer, OUT copied integer
) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    stop bigint;
    seqs bigint[];
BEGIN
    PERFORM lock_for_operator();
    stop := stretch_end(at_seq, upto, greatest(wanted, 5000));
    seqs := ARRAY(
        SELECT seq FROM replayable(route_id, at_seq, stop, owed_from, topic_likes, topic_regexes, its_key)
        ORDER BY seq LIMIT wanted);
    PERFORM copy_messages(seqs, array_fill(route_id, ARRAY[cardinality(seqs)]), false);
    copied := cardinality(seqs);
    at_seq := nullif(coalesce(seqs[wanted], stop), upto);
END $$;

-- Whether a new message would now have to wait behind more than `allowed` others, in the outbox or on
-- the route. Where nothing is being delivered there is nobody to make way for.
CREATE OR REPLACE FUNCTION {schema}.is_crowded(route_id integer, allowed integer) RETURNS boolean
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    waiting bigint := 0;
BEGIN
    IF EXISTS (SELECT FROM heartbeat WHERE expires_at > now()) THEN
        waiting := (SELECT count(*) FROM (SELECT FROM ready_rows() LIMIT allowed + 1) ready);
    END IF;
    IF is_served(route_id) AND (SELECT NOT paused AND unreachable_since IS NULL FROM route WHERE id = route_id) THEN
        SELECT waiting + coalesce(sum(size - claimed), 0) INTO waiting FROM (
            SELECT size, claimed FROM route r, runs_of(r.id, r.epoch)
            WHERE r.id = route_id AND NOT is_suspect(suspicion) AND due <= now() AND size > claimed LIMIT allowed + 1
        ) due_runs;
    END IF;
    RETURN waiting > allowed;
END $$;
