-- What applications ask about one message, by its id, in their own transactions.

-- An `after_dead` function gets a copy with the message's id. It is no part of the message's own outcome,
-- and must run even if the message is cancelled.
CREATE OR REPLACE FUNCTION {schema}.is_epilogue(headers jsonb) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN (headers ? 'relay-last-attempt') IS TRUE;

CREATE OR REPLACE FUNCTION {schema}.own_seqs(wanted uuid) RETURNS bigint[] LANGUAGE plpgsql STABLE {pinned} AS $$
DECLARE
    seqs bigint[] := seqs_of(wanted);
BEGIN
    RETURN ARRAY(SELECT seq FROM message WHERE seq = ANY(seqs) AND NOT is_epilogue(headers));
END $$;

-- The rows that were not delayed have no index on their ids. This reads them newest first. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.ready_with_id(wanted uuid)
RETURNS TABLE (place tid, only_route integer, headers jsonb, topic text, payload json, payload_id uuid, created_at timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT ctid, only_route, headers, topic, payload, payload_id, created_at FROM {schema}.outbox
    WHERE (deliver_at IS NULL OR deliver_at <= created_at) AND position >= (SELECT floor FROM {schema}.outbox_floor) AND id = $1
    ORDER BY position DESC OFFSET 0
$$;

-- The places in the log at which the message may stand. The log has no index on ids, so it is searched
-- only when neither the caller nor a record knows, and its newest rows first.
CREATE OR REPLACE FUNCTION {schema}.likely_seqs(wanted uuid, known_seq bigint) RETURNS bigint[]
LANGUAGE plpgsql STABLE {pinned} AS $$
DECLARE
    seqs bigint[] := ARRAY(
        SELECT seq FROM (
            SELECT route, seq FROM job WHERE message_id = wanted UNION ALL SELECT route, seq FROM dead_letter WHERE id = wanted
            UNION ALL SELECT route, seq FROM dropped WHERE id = wanted AND seq > 0
        ) recorded WHERE NOT EXISTS (SELECT FROM route r WHERE r.id = recorded.route AND r.definition ? 'after_dead')
        UNION SELECT seq FROM message WHERE seq = known_seq AND id = wanted);
BEGIN
    IF seqs = '{}' THEN
        IF EXISTS (SELECT FROM outbox WHERE deliver_at > created_at AND id = wanted) THEN
            RETURN seqs;
        END IF;
        seqs := ARRAY(
            SELECT seq FROM (SELECT seq, id, is_copy FROM message ORDER BY seq DESC LIMIT 2000) newest
            WHERE id = wanted AND NOT is_copy);
        IF seqs = '{}' AND EXISTS (SELECT FROM ready_with_id(wanted) WHERE only_route IS NULL) THEN
            RETURN seqs;
        END IF;
    END IF;
    -- A dead letter is retried as a copy, and a route that was catching up got one.
    IF seqs = '{}' OR EXISTS (SELECT FROM dropped WHERE id = wanted AND how = 'retried') OR EXISTS (
        SELECT FROM message m WHERE seq = ANY(seqs) AND NOT is_copy AND (no_route() = ANY(routes) OR EXISTS (
            SELECT FROM route r WHERE definition ? 'track' AND takes(m.topic, likes, regexes)
                AND NOT m.routes && ARRAY[r.id, in_key_order(r.id), withdrawn_from(r.id)])))
    THEN
        RETURN seqs || own_seqs(wanted);
    END IF;
    RETURN seqs;
END $$;

-- A row for each route that has the message, one with no route while none does, and no row for an unknown id.
CREATE OR REPLACE FUNCTION {schema}.job_outcomes(wanted uuid, known_seq bigint DEFAULT NULL) RETURNS TABLE (
    route text, tracked boolean, state text, value json, progress float8, error text, attempts integer,
    updated_at timestamptz, seq bigint
) LANGUAGE plpgsql STABLE {pinned} AS $$
#variable_conflict use_column
DECLARE
    seqs bigint[] := likely_seqs(wanted, known_seq);
    last_drop dropped := (SELECT d FROM dropped d WHERE id = wanted ORDER BY at DESC LIMIT 1);
BEGIN
    RETURN QUERY
    SELECT r.name, (r.definition ->> 'track') IS NOT NULL, named.state, j.value, j.progress,
        CASE WHEN named.state = 'succeeded' THEN j.error ELSE coalesce(letter.error, failure.error) END,
        coalesce(letter.attempts, failure.number, 0) + (named.state IN ('succeeded', 'running'))::integer,
        coalesce(letter.died_at, gone.at, j.updated_at), its.seq
    FROM (
        SELECT route, max(seq) AS seq FROM (
            SELECT abs(signed) % withdrawn_from(0) AS route, seq FROM message, unnest(routes) signed WHERE seq = ANY(seqs)
            UNION ALL SELECT r.id, m.seq FROM message m, route r
                WHERE m.seq = ANY(seqs) AND m.seq > r.caught_up_to AND m.seq > r.missed_after AND takes(m.topic, r.likes, r.regexes)
            UNION ALL SELECT route, seq FROM job WHERE message_id = wanted
            UNION ALL SELECT route, seq FROM dead_letter WHERE id = wanted
            UNION ALL SELECT route, seq FROM dropped WHERE id = wanted
        ) everywhere GROUP BY route
    ) its
    JOIN route r ON r.id = its.route AND (r.definition ? 'after_dead') IS NOT TRUE
    LEFT JOIN job j ON j.message_id = wanted AND j.route = its.route AND j.seq = its.seq
    LEFT JOIN dead_letter letter ON letter.route = its.route AND letter.seq = its.seq
    LEFT JOIN LATERAL (
        SELECT how, at FROM dropped WHERE id = wanted AND route = its.route AND seq = its.seq LIMIT 1) gone ON true
    LEFT JOIN LATERAL (
        SELECT error, number FROM attempt WHERE id = wanted AND route = its.route AND seq = its.seq
        ORDER BY at DESC LIMIT 1) failure ON true,
    LATERAL (
        SELECT CASE WHEN letter.seq IS NOT NULL THEN 'dead' WHEN j.succeeded THEN 'delivered'
            ELSE coalesce(gone.how, fate(its.route, its.seq), CASE WHEN its.seq > r.caught_up_to THEN 'waiting' END)
        END AS how OFFSET 0) ended,
    LATERAL (
        SELECT CASE
            WHEN ended.how = 'delivered' THEN 'succeeded'
            WHEN ended.how = 'discarded' THEN 'dead'
            WHEN ended.how IN ('purged', 'dropped') OR ended.how = 'waiting' AND is_cancelled(its.seq) THEN 'cancelled'
            WHEN ended.how = 'retried' THEN CASE WHEN last_drop.how = 'cancelled' THEN 'cancelled' ELSE 'waiting' END
            ELSE ended.how END AS state OFFSET 0) named
    WHERE ended.how IS NOT NULL;
    IF FOUND THEN
        RETURN;
    END IF;

    tracked := false;
    attempts := 0;
    IF last_drop.how IN ('cancelled', 'expired') OR EXISTS (SELECT FROM unnest(seqs) s WHERE is_cancelled(s)) THEN
        state := CASE WHEN last_drop.how = 'expired' THEN 'expired' ELSE 'cancelled' END;
    ELSIF seqs <> '{}' OR EXISTS (SELECT FROM message_group WHERE id = wanted AND topic IS NOT NULL)
        OR EXISTS (SELECT FROM outbox WHERE deliver_at > created_at AND id = wanted)
        OR EXISTS (SELECT FROM ready_with_id(wanted))
    THEN
        state := 'waiting';
    ELSIF last_drop.repeats <> wanted AND NOT EXISTS (SELECT FROM dropped WHERE id = last_drop.repeats AND how = 'duplicate') THEN
        -- A duplicate shares the outcome of the message that it repeated.
        RETURN QUERY SELECT * FROM job_outcomes(last_drop.repeats, known_seq);
        RETURN;
    ELSIF last_drop.how IS NOT NULL THEN
        state := 'cancelled';
        error := CASE last_drop.how WHEN 'replaced' THEN 'A newer message with its debounce name replaced it.'
            WHEN 'duplicate' THEN 'It was dropped as a duplicate.' END;
    ELSE
        RETURN;
    END IF;
    RETURN NEXT;
END $$;

-- Whether the message was delayed, waiting or running. It locks no run, so the caller's transaction
-- holds up nothing else.
CREATE OR REPLACE FUNCTION {schema}.cancel(id uuid) RETURNS boolean LANGUAGE plpgsql {pinned} AS $$
DECLARE
    places tid[];
    cancelled boolean := false;
    whole message_group;
BEGIN
    IF NOT may_drop_rows() THEN -- a producer with rights on the outbox alone
        DELETE FROM outbox o WHERE deliver_at > created_at AND o.id = cancel.id;
        RETURN FOUND;
    END IF;
    -- In the order that a message moves, so that it cannot slip past. Each lock waits for the move under way.
    FOR whole IN SELECT * FROM message_group g WHERE g.id = cancel.id AND topic IS NOT NULL FOR UPDATE LOOP
        INSERT INTO dropped (id, how, topic) VALUES (whole.id, 'cancelled', whole.topic);
        RETURN drop_thens(ARRAY[whole.watch]) > 0;
    END LOOP;
    places := ARRAY(SELECT ctid FROM outbox o WHERE deliver_at > created_at AND o.id = cancel.id FOR UPDATE);
    IF places <> '{}' THEN
        RETURN drop_rows(places, 'cancelled') > 0;
    END IF;
    places := ARRAY(
        SELECT ctid FROM outbox WHERE ctid = ANY(ARRAY(SELECT place FROM ready_with_id(cancel.id) WHERE NOT is_epilogue(headers)))
        FOR UPDATE);
    cancelled := drop_rows(places, 'cancelled') > 0;
    RETURN (SELECT count(*) FILTER (WHERE cancel_message(seq)) > 0
        FROM unnest(own_seqs(cancel.id)) seq WHERE NOT is_cancelled(seq)) OR cancelled;
END $$;

-- The messages that workers have in hand on tracked routes, oldest first.
CREATE OR REPLACE FUNCTION {schema}.running_jobs(wanted integer) RETURNS TABLE (
    message_id uuid, route text, topic text, key text, progress float8, updated_at timestamptz, cancelling boolean
) LANGUAGE plpgsql STABLE {pinned} AS $$
#variable_conflict use_column
BEGIN
    RETURN QUERY SELECT m.id, m.name, m.topic, m.key, j.progress, j.updated_at, is_cancelled(m.seq)
    FROM (
        SELECT r.id AS route_id, r.name, m.* FROM route r, runs_of(r.id, r.epoch) owed, LATERAL (
            SELECT seq, id, topic, key FROM messages_of(owed.route, owed.lane, owed.first_seq, owed.last_seq)
            LIMIT CASE WHEN owed.lane < 0 THEN 1 ELSE owed.claimed END) m
        WHERE r.definition ? 'track' AND owed.worker IS NOT NULL ORDER BY m.seq LIMIT wanted
    ) m LEFT JOIN job j ON j.message_id = m.id AND j.route = m.route_id AND j.seq = m.seq ORDER BY m.seq;
END $$;

-- The ids of the delayed messages with a dedupe key, which belongs to one topic and tenant. NULL for
-- either means any, unless that leaves a choice. With `or_other_topic`, the topic is only preferred.
CREATE OR REPLACE FUNCTION {schema}.delayed_with(its_dedupe_key text, its_topic text, its_tenant text, or_other_topic boolean)
RETURNS uuid[] LANGUAGE plpgsql STABLE {pinned} AS $$
DECLARE
    ids uuid[];
    scopes bigint;
BEGIN
    IF its_tenant IS NULL AND (its_topic IS NULL OR or_other_topic) AND NOT has_column_privilege('outbox', 'headers', 'SELECT') THEN
        RETURN ARRAY(SELECT id FROM outbox WHERE deliver_at > created_at AND dedupe_key = its_dedupe_key);
    END IF;
    SELECT array_agg(id), count(DISTINCT (topic, tenant_in(headers))) INTO ids, scopes FROM outbox
    WHERE deliver_at > created_at AND dedupe_key = its_dedupe_key AND topic = coalesce(its_topic, topic)
        AND (its_tenant IS NULL OR tenant_in(headers) = tenant_in(jsonb_build_object('tenant', its_tenant)));
    IF scopes > 1 THEN
        RAISE cardinality_violation USING MESSAGE =
            'delayed messages of several topics or tenants have that dedupe_key. Also give the topic and tenant, or use the id';
    ELSIF scopes = 0 AND or_other_topic THEN
        RETURN delayed_with(its_dedupe_key, NULL, its_tenant, false);
    END IF;
    RETURN ids;
END $$;
