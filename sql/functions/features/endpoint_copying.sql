-- Making endpoints' copies of messages. Fanning out and recovering both hold the intake lock, so each sees
-- all that the other has done, and an endpoint gets a key's messages in their order.

-- Puts in the outbox a copy of each message for the endpoint in the same place of the other arrays.
-- Returns the places of those that may skip the outbox's line: all but the ones with an endpoint's one key,
-- which may have older ones from version 1 there.
CREATE OR REPLACE FUNCTION {schema}.copy_for_endpoints(
    route_name text, seqs bigint[], endpoints uuid[], one_keys boolean[], keep_expiry boolean
) RETURNS tid[] LANGUAGE plpgsql {pinned} AS $$
DECLARE
    delivery integer := delivery_route(route_name);
    places tid[];
    payloads uuid[];
BEGIN
    -- Without a route of their own, the copies would go to every route.
    IF delivery IS NULL THEN
        RAISE 'route %-delivery is not registered', route_name;
    END IF;
    PERFORM hold_payloads(seqs);
    WITH original AS MATERIALIZED (
        SELECT m.*, audience, their_one_keys FROM (
            SELECT seq, array_agg(endpoint::text) AS audience, array_agg(one_key) AS their_one_keys
            FROM unnest(seqs, endpoints, one_keys) WITH ORDINALITY pair(seq, endpoint, one_key, n)
            GROUP BY seq ORDER BY min(n)
        ) wanted, LATERAL (
            SELECT created_at, id, topic, priority, CASE WHEN keep_expiry THEN expires_at END AS expires_at,
                payload, payload_bytes, coalesce(payload_size, length_of(payload, payload_bytes)) AS length,
                -- The log has a large payload itself where the message was delayed, or is version 1's.
                CASE WHEN is_large(payload, payload_bytes) THEN store_payload(payload, payload_bytes) ELSE payload_id END AS shared,
                payload_id IS NULL AS is_stored_now,
                ':' || CASE WHEN octet_length(key) > 900 THEN encode(sha256(convert_to(key, 'UTF8')), 'hex') ELSE key END
                    AS key_end,
                -- A producer's headers are for its own systems, and stay behind.
                jsonb_strip_nulls(jsonb_build_object(
                    'relay-key', key,
                    'traceparent', left(headers ->> 'traceparent', 255),
                    'content-type', (
                        SELECT left(min(h.value), 255) FROM jsonb_each_text(headers) h WHERE lower(h.key) = 'content-type')
                )) AS headers
            FROM message WHERE seq = wanted.seq OFFSET 0
        ) m
    ), copied AS (
        INSERT INTO outbox (
            created_at, id, only_route, topic, priority, expires_at, key, headers, payload, payload_bytes, payload_id, payload_size)
        SELECT created_at, id, delivery, topic, priority, expires_at,
            'endpoint:' || endpoint || CASE WHEN one_key THEN '' ELSE key_end END,
            headers || jsonb_build_object('tenant', endpoint),
            CASE WHEN shared IS NULL THEN payload END, CASE WHEN shared IS NULL THEN payload_bytes END, shared,
            CASE WHEN shared IS NOT NULL THEN length END
        FROM original, LATERAL (SELECT unnest(audience) AS endpoint, unnest(their_one_keys) AS one_key) each
        RETURNING ctid AS place, key
    )
    SELECT ARRAY(SELECT place FROM copied WHERE key IS NULL OR substr(key, 46, 1) = ':'),
        (SELECT array_agg(shared) FROM original, generate_series(1 + is_stored_now::integer, cardinality(audience))
            WHERE shared IS NOT NULL)
    INTO places, payloads;
    PERFORM share_payloads(payloads);
    RETURN nullif(places, '{}');
END $$;

-- An endpoint's copies change their keys only when it is owed none, or a key's next message could overtake.
CREATE OR REPLACE FUNCTION {schema}.change_endpoints_order(route_name text, seqs bigint[]) RETURNS void
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    delivery integer := delivery_route(route_name);
    idle uuid[] := ARRAY(
        SELECT id FROM endpoint e WHERE route = route_name AND serial <> has_one_key
            AND coalesce(tenant, '') = ANY(ARRAY(SELECT DISTINCT tenant_of(headers) FROM message WHERE seq = ANY(seqs)))
            AND NOT EXISTS (SELECT FROM endpoint_runs(delivery, e.id) OFFSET 0)
        FOR NO KEY UPDATE SKIP LOCKED);
BEGIN
    IF idle <> '{}' THEN
        UPDATE endpoint SET has_one_key = serial WHERE id = ANY(ARRAY(
            SELECT unnest(idle) EXCEPT SELECT endpoint_of(key, NULL) FROM ready_rows() WHERE only_route = delivery));
    END IF;
END $$;

-- One step of fanning messages out: at most `step` copies. The first message has already gone to the
-- endpoints up to `at_endpoint`, which is moved on. `done` messages are now complete, and `untenanted`
-- lists the topics of those that named no tenant and so reached nobody.
CREATE OR REPLACE FUNCTION {schema}.fan_out(
    route_name text, seqs bigint[], step integer, INOUT at_endpoint uuid, OUT done integer, OUT untenanted text[]
) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    after_endpoint uuid := at_endpoint;
    pairs record;
    places tid[];
BEGIN
    PERFORM commit_durably(); -- the worker settles these messages on another connection
    -- Before the intake lock, or every route's intake could wait for them.
    LOCK endpoint, endpoint_missed, outbox, large_payload, payload_share IN ROW EXCLUSIVE MODE;
    PERFORM pg_advisory_xact_lock(lock_key('intake'));
    IF EXISTS (SELECT FROM endpoint WHERE route = route_name AND serial <> has_one_key) THEN
        PERFORM change_endpoints_order(route_name, seqs);
    END IF;
    SELECT count(*) AS found, max(n) AS last_n, (array_agg(id))[step] AS last_id,
        array_agg(seq) FILTER (WHERE NOT is_behind) AS copy_seqs, array_agg(id) FILTER (WHERE NOT is_behind) AS copy_ids,
        array_agg(has_one_key) FILTER (WHERE NOT is_behind) AS one_keys,
        array_agg(seq) FILTER (WHERE is_behind) AS missed_seqs, array_agg(id) FILTER (WHERE is_behind) AS missed_ids,
        array_agg(topic) FILTER (WHERE id IS NULL AND coalesce(tenant, '') = '' AND (n > 1 OR after_endpoint IS NULL))
            AS unheard
    INTO pairs FROM (
        SELECT n, seq, m.*, e.* FROM unnest(seqs) WITH ORDINALITY given(seq, n)
        CROSS JOIN LATERAL (SELECT topic, tenant_of(headers) AS tenant FROM message WHERE seq = given.seq OFFSET 0) m
        LEFT JOIN LATERAL (
            SELECT id, has_one_key, is_behind FROM endpoint
            WHERE route = route_name AND coalesce(endpoint.tenant, '') = m.tenant COLLATE "C"
                AND id >= coalesce(CASE WHEN n = 1 THEN after_endpoint END, '00000000-0000-0000-0000-000000000000')
                AND (n > 1 OR id IS DISTINCT FROM after_endpoint) AND matches(m.topic, likes, regexes)
            ORDER BY id OFFSET 0
        ) e ON true LIMIT step
    ) next;

    untenanted := pairs.unheard;
    at_endpoint := pairs.last_id;
    done := CASE WHEN pairs.found < step THEN cardinality(seqs) ELSE pairs.last_n - (at_endpoint IS NOT NULL)::integer END;
    IF pairs.missed_ids IS NOT NULL THEN
        INSERT INTO endpoint_missed SELECT * FROM unnest(pairs.missed_ids, pairs.missed_seqs) ON CONFLICT DO NOTHING;
    END IF;
    IF pairs.copy_ids IS NOT NULL THEN
        places := copy_for_endpoints(route_name, pairs.copy_seqs, pairs.copy_ids, pairs.one_keys, keep_expiry => true);
        PERFORM log_at_once(places) WHERE places IS NOT NULL;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION {schema}.copy_for_endpoint(e {schema}.endpoint, seqs bigint[], keep_expiry boolean)
RETURNS tid[] LANGUAGE sql AS $$
    SELECT {schema}.copy_for_endpoints(e.route, seqs,
        array_fill(e.id, ARRAY[cardinality(seqs)]), array_fill(e.has_one_key, ARRAY[cardinality(seqs)]), keep_expiry)
$$;

-- Sends an enabled endpoint the next `step` messages that it missed. New ones join those until none is left.
-- Returns whether there are more.
CREATE OR REPLACE FUNCTION {schema}.recover_endpoint(endpoint_id uuid, step integer) RETURNS boolean
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    e endpoint;
    missed bigint[];
    kept bigint[];
    places tid[];
BEGIN
    LOCK endpoint, endpoint_missed, outbox, large_payload, payload_share IN ROW EXCLUSIVE MODE;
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
    places := copy_for_endpoint(e, kept, keep_expiry => true);
    PERFORM log_at_once(places) WHERE places IS NOT NULL;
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
    PERFORM copy_for_endpoint(endpoint, seqs, keep_expiry => false) FROM endpoint WHERE id = endpoint_id;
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
    PERFORM copy_for_endpoint(e, ARRAY[original], keep_expiry => false) WHERE resend;
    RETURN 'sent';
END $$;
