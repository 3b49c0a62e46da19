-- Sending one endpoint what it missed, its history, or one message again.

CREATE OR REPLACE FUNCTION {schema}.send_again(e {schema}.endpoint, seqs bigint[]) RETURNS void LANGUAGE plpgsql {pinned} AS $$
BEGIN
    PERFORM enqueue_copies(required_route(e.route || '-delivery'), seqs, array_fill(e.id, ARRAY[cardinality(seqs)]),
        e.has_one_key, keep_expiry => false);
END $$;

-- Sends an enabled endpoint the next `step` messages that it missed. New ones join those until none is left.
-- Returns whether there are more.
CREATE OR REPLACE FUNCTION {schema}.recover_endpoint(endpoint_id uuid, step integer) RETURNS boolean
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    e endpoint;
    missed bigint[];
    kept bigint[];
BEGIN
    LOCK endpoint, endpoint_missed, outbox, message, run, large_payload, payload_share IN ROW EXCLUSIVE MODE;
    -- An operator may be erasing these messages.
    IF NOT await_intake() OR NOT pg_try_advisory_xact_lock_shared(lock_key('routes')) THEN
        RETURN true;
    END IF;
    SELECT * INTO e FROM endpoint WHERE id = endpoint_id AND is_behind AND disabled_at IS NULL FOR NO KEY UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    SELECT array_agg(seq), coalesce(array_agg(seq) FILTER (WHERE size IS NOT NULL), '{}') INTO missed, kept FROM (
        SELECT seq, size, coalesce(sum(size) OVER (ORDER BY seq), 0) AS bytes
        FROM (SELECT seq FROM endpoint_missed WHERE endpoint = e.id ORDER BY seq LIMIT step) next LEFT JOIN message USING (seq)
    ) sized WHERE bytes - coalesce(size, 0) < 8e6;
    PERFORM copy_for_endpoints(
        e.route, kept, array_fill(e.id, ARRAY[cardinality(kept)]), array_fill(e.has_one_key, ARRAY[cardinality(kept)]));
    DELETE FROM endpoint_missed WHERE endpoint = e.id AND seq = ANY(missed);
    UPDATE endpoint SET is_behind = EXISTS (SELECT FROM endpoint_missed WHERE endpoint = e.id),
        unrecoverable = unrecoverable + coalesce(cardinality(missed), 0) - cardinality(kept)
    WHERE id = e.id RETURNING is_behind INTO e.is_behind;
    RETURN e.is_behind;
END $$;

-- The history that an endpoint would be sent today, less what it is still owed or has as dead letters.
CREATE OR REPLACE FUNCTION {schema}.endpoint_history(endpoint_id uuid, after_seq bigint, upto bigint)
RETURNS SETOF bigint LANGUAGE plpgsql STABLE {pinned} AS $$
DECLARE
    e endpoint := (SELECT endpoint FROM endpoint WHERE id = endpoint_id);
    fanning integer := (SELECT id FROM route WHERE name = e.route);
    delivery integer := delivery_route(e.route);
BEGIN
    RETURN QUERY
    SELECT m.seq FROM replayable(fanning, after_seq, upto, 0, e.likes, e.regexes, NULL) m
    WHERE tenant_of(m.headers) = coalesce(e.tenant, '') AND m.id NOT IN (
            SELECT owed.id FROM endpoint_runs(delivery, e.id) r, messages_of(r.route, r.lane, r.first_seq, r.last_seq) owed
            UNION ALL
            SELECT id FROM endpoint_dead_letters(delivery, e.id))
        AND NOT EXISTS (SELECT FROM endpoint_missed WHERE endpoint = e.id AND seq = m.seq)
    ORDER BY m.seq;
END $$;

-- Copies one stretch of that history, and moves `at_seq` on. It is NULL when there is no more.
CREATE OR REPLACE FUNCTION {schema}.endpoint_replay_step(
    endpoint_id uuid, INOUT at_seq bigint, upto bigint, OUT copied integer
) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    stop bigint;
    seqs bigint[];
BEGIN
    PERFORM lock_for_operator();
    stop := stretch_end(at_seq, upto, 5000);
    seqs := ARRAY(SELECT endpoint_history(endpoint_id, at_seq, stop));
    copied := cardinality(seqs);
    PERFORM send_again(endpoint, seqs) FROM endpoint WHERE id = endpoint_id;
    at_seq := nullif(stop, upto);
END $$;

-- Resends or skips one message for one endpoint. Returns what the message was to that endpoint: 'dead',
-- 'pending', 'sent' (or otherwise over), or NULL if it is none of its retained messages.
CREATE OR REPLACE FUNCTION {schema}.steer_endpoint_message(endpoint_id uuid, message_id uuid, resend boolean)
RETURNS text LANGUAGE plpgsql {pinned} AS $$
DECLARE
    e endpoint := (SELECT endpoint FROM endpoint WHERE id = endpoint_id);
    delivery integer := delivery_route(e.route);
    seqs bigint[] := seqs_of(message_id);
    owed record;
    original bigint;
BEGIN
    PERFORM lock_for_operator();
    IF (SELECT resolve_dead(array_agg(route), array_agg(seq), resend) > 0 FROM dead_letter
        WHERE id = message_id AND route + 0 = delivery AND endpoint_of(key, headers) = e.id) THEN
        RETURN 'dead';
    END IF;

    SELECT m.seq, r.lane INTO owed FROM message m, unnest(m.routes) signed, run_owing(signed, m.lane, m.seq) r
    WHERE m.seq = ANY(seqs) AND abs(signed) = delivery AND endpoint_of(m.key, m.headers) = e.id;
    IF FOUND THEN
        PERFORM cancel_message(owed.seq) WHERE NOT resend;
        UPDATE run SET due = clock_timestamp() WHERE route = delivery AND lane = owed.lane AND first_seq = owed.seq
            AND worker IS NULL AND due > clock_timestamp() AND due < 'infinity';
        RETURN 'pending';
    END IF;

    SELECT m.seq INTO original FROM message m, route r
    WHERE m.seq = ANY(seqs) AND NOT m.is_copy AND tenant_of(m.headers) = coalesce(e.tenant, '') AND r.name = e.route
        AND takes(m.topic, r.likes, r.regexes) AND matches(m.topic, e.likes, e.regexes);
    IF original IS NULL THEN
        RETURN NULL;
    ELSIF EXISTS (SELECT FROM endpoint_missed WHERE endpoint = e.id AND seq = ANY(seqs)) THEN
        DELETE FROM endpoint_missed WHERE endpoint = e.id AND seq = ANY(seqs) AND NOT resend;
        RETURN 'pending';
    END IF;
    PERFORM send_again(e, ARRAY[original]) WHERE resend;
    RETURN 'sent';
END $$;
