-- Retention deletes history by age and by size. It never deletes what is owed or unrouted, and a
-- dead letter has a copy of its own.

CREATE OR REPLACE FUNCTION {schema}.delete_delivered(after_seq bigint, upto bigint) RETURNS bigint
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    deleted bigint;
    payloads uuid[];
BEGIN
    -- While there are few runs, one look at them all spares most messages a look-up each.
    WITH sample AS (SELECT lane, first_seq, last_seq FROM route r, runs_of(r.id, r.epoch) LIMIT 20000),
    pins AS (SELECT * FROM sample WHERE first_seq <= upto AND last_seq > after_seq),
    gone AS (
        DELETE FROM message m
        WHERE seq > after_seq AND seq <= upto AND NOT is_unrouted(routes) AND CASE
            WHEN (SELECT count(*) < 20000 FROM sample) AND NOT EXISTS (SELECT FROM pins WHERE is_range(lane))
                AND (m.lane IS NULL OR m.lane NOT IN (SELECT lane FROM pins)) THEN true
            ELSE NOT EXISTS (
                SELECT FROM unnest(m.routes) signed WHERE m.seq >= CASE WHEN signed < 0
                    THEN (SELECT first_seq FROM run WHERE route = -signed AND lane = m.lane)
                    ELSE (SELECT first_seq FROM run WHERE route = signed AND lane >= m.seq ORDER BY lane LIMIT 1) END)
        END RETURNING payload_id
    )
    SELECT count(*), array_agg(payload_id) FILTER (WHERE payload_id IS NOT NULL) INTO deleted, payloads FROM gone;
    PERFORM release_payloads(payloads);
    RETURN deleted;
END $$;

-- One step. Returns whether another is worth taking at once.
CREATE OR REPLACE FUNCTION {schema}.prune(
    keep_seconds float8, keep_bytes bigint, dedupe_seconds float8, step integer
) RETURNS boolean LANGUAGE plpgsql {pinned} AS $$
DECLARE
    too_old timestamptz := now() - make_interval(secs => least(keep_seconds, 1e10));
    too_far bigint := coalesce(pg_sequence_last_value('log_bytes'), 0) - keep_bytes;
    reached sweep;
    oldest message;
    upto bigint;
    again_upto bigint;
    empty_upto bigint;
    more boolean := false;
BEGIN
    IF NOT pg_try_advisory_xact_lock(lock_key('prune'))
        OR EXISTS (SELECT FROM route WHERE caught_up_to IS NOT NULL) THEN
        RETURN false;
    END IF;
    SELECT * INTO reached FROM sweep;

    -- What was owed when the first pass came by is visited in a cycle.
    IF reached.reswept_seq <= reached.empty_seq THEN
        empty_upto := coalesce(
            (SELECT min(seq) - 1 FROM message WHERE seq > reached.empty_seq AND seq <= reached.swept_seq),
            reached.swept_seq);
        reached.reswept_seq := empty_upto;
    END IF;
    again_upto := stretch_end(reached.reswept_seq, reached.swept_seq, step);
    IF again_upto IS NOT NULL THEN
        more := delete_delivered(reached.reswept_seq, again_upto) > 0;
    END IF;

    SELECT taken_at, log_bytes INTO oldest.taken_at, oldest.log_bytes FROM message
    WHERE seq > reached.swept_seq ORDER BY seq LIMIT 1;
    IF oldest.taken_at <= too_old OR oldest.log_bytes < too_far THEN
        SELECT max(seq) INTO upto FROM (
            SELECT seq, taken_at, log_bytes FROM message WHERE seq > reached.swept_seq ORDER BY seq LIMIT step
        ) next WHERE (taken_at <= too_old OR log_bytes < too_far) AND log_bytes < oldest.log_bytes + 64e6;
        PERFORM delete_delivered(reached.swept_seq, upto);
        more := true;
    END IF;
    UPDATE sweep SET swept_seq = coalesce(upto, swept_seq), reswept_seq = coalesce(again_upto, 0),
        empty_seq = coalesce(empty_upto, empty_seq)
    WHERE upto IS NOT NULL OR reswept_seq <> coalesce(again_upto, 0) OR empty_seq <> empty_upto;

    DELETE FROM dedupe WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM dedupe WHERE taken_at < now() - make_interval(secs => least(dedupe_seconds, 1e10))
        ORDER BY taken_at LIMIT step FOR UPDATE SKIP LOCKED));
    RETURN more OR FOUND;
END $$;
