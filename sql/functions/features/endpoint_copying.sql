-- Making endpoints' copies of messages. Fanning out and recovering both hold the intake lock, so each sees
-- all that the other has done, and an endpoint gets a key's messages in their order.

-- A route's id. Going on without one would lose messages, or send their copies to every route.
CREATE OR REPLACE FUNCTION {schema}.required_route(route_name text, OUT found_id integer) LANGUAGE plpgsql STABLE AS $$
BEGIN
    found_id := (SELECT id FROM {schema}.route WHERE name = route_name);
    IF found_id IS NULL THEN
        RAISE 'route % is not registered', route_name;
    END IF;
END $$;

-- Pairs of a logged message and an endpoint, as a row for each message with what all its copies have in common.
-- `n` gives their order. A copy's key is its endpoint's, and then `key_end`. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.originals(seqs bigint[], endpoints uuid[]) RETURNS TABLE (
    n bigint, audience uuid[], created_at timestamptz, id uuid, topic text, priority smallint, expires_at timestamptz,
    payload json, payload_bytes bytea, payload_id uuid, payload_size integer, key_end text, headers jsonb
) LANGUAGE sql STABLE AS $$
    SELECT wanted.n, wanted.audience, content.* FROM (
        SELECT pair.seq, min(pair.n) AS n, array_agg(pair.endpoint) AS audience
        FROM unnest($1, $2) WITH ORDINALITY pair(seq, endpoint, n) GROUP BY pair.seq
    ) wanted, LATERAL (
        SELECT m.created_at, m.id, m.topic, m.priority, m.expires_at, m.payload, m.payload_bytes, m.payload_id, m.payload_size,
            ':' || CASE WHEN octet_length(m.key) > 900 THEN encode(sha256(convert_to(m.key, 'UTF8')), 'hex') ELSE m.key END,
            -- A producer's headers are for its own systems, and stay behind.
            jsonb_strip_nulls(jsonb_build_object(
                'relay-key', m.key,
                'traceparent', left(m.headers ->> 'traceparent', 255),
                'content-type', (
                    SELECT left(min(h.value), 255) FROM jsonb_each_text(m.headers) h WHERE lower(h.key) = 'content-type')))
        FROM {schema}.message m WHERE m.seq = wanted.seq OFFSET 0
    ) content OFFSET 0
$$;

-- Puts in the outbox a copy of each message for the endpoint in the same place of the other array.
CREATE OR REPLACE FUNCTION {schema}.enqueue_copies(
    delivery integer, seqs bigint[], endpoints uuid[], one_key boolean, keep_expiry boolean
) RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    payloads uuid[];
BEGIN
    PERFORM hold_payloads(ARRAY(SELECT DISTINCT unnest(seqs)));
    WITH copied AS (
        INSERT INTO outbox (
            created_at, id, only_route, topic, priority, expires_at, key, headers, payload, payload_bytes, payload_id, payload_size)
        SELECT created_at, id, delivery, topic, priority, CASE WHEN keep_expiry THEN expires_at END,
            endpoint_key(endpoint) || CASE WHEN one_key THEN '' ELSE key_end END,
            headers || jsonb_build_object('tenant', endpoint), payload, payload_bytes, payload_id, payload_size
        FROM originals(seqs, endpoints), unnest(audience) endpoint ORDER BY n RETURNING payload_id
    )
    SELECT array_agg(payload_id) INTO payloads FROM copied WHERE payload_id IS NOT NULL;
    PERFORM share_payloads(payloads);
END $$;

-- Logs a copy of each message for the endpoint in the same place of the other array. It records what is owed
-- as `append` does, at a third of the cost, since the copies skip the outbox and much is known once for many.
CREATE OR REPLACE FUNCTION {schema}.log_copies(delivery integer, seqs bigint[], endpoints uuid[]) RETURNS void
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    its_epoch integer := (SELECT epoch FROM route WHERE id = delivery);
    base bigint := log_end();
    bytes bigint := coalesce(pg_sequence_last_value('log_bytes'), 0);
    moment timestamptz := clock_timestamp();
    payloads uuid[];
BEGIN
    PERFORM hold_payloads(ARRAY(SELECT DISTINCT unnest(seqs)));
    WITH original AS MATERIALIZED (
        SELECT *, count(*) OVER (PARTITION BY key_end COLLATE "C") = 1 AND count(*) OVER () >= 4 AS may_be_lone,
            logged_size(coalesce(payload_size, length_of(payload, payload_bytes)), topic,
                endpoint_key(endpoints[1]) || key_end, headers || jsonb_build_object('tenant', endpoints[1])) AS size
        FROM originals(seqs, endpoints)
    ), copies AS (
        SELECT original.*, each.*, key IS NOT NULL AND (NOT may_be_lone OR EXISTS (
            SELECT FROM owed_on_key(delivery, its_epoch, lane_of(key), ranges_from, spans_from) OFFSET 0)) AS in_order
        FROM range_starts(delivery, its_epoch), original, LATERAL (
            SELECT endpoint, endpoint_key(endpoint) || key_end AS key FROM unnest(audience) endpoint OFFSET 0) each
        OFFSET 0
    ), logged AS (
        INSERT INTO message (
            seq, lane, log_bytes, taken_at, size, is_copy, routes, expires_at, payload_id, payload_size, {content})
        -- Each endpoint's copies stand together, and within them those of each range.
        SELECT base + row_number() OVER (ORDER BY endpoint, CASE WHEN NOT in_order THEN coalesce(priority, 0) END, n),
            lane_of(key), bytes, moment, size, true, ARRAY[CASE WHEN in_order THEN in_key_order(delivery) ELSE delivery END],
            expires_at, payload_id, payload_size, created_at, id, topic, key, headers || jsonb_build_object('tenant', endpoint),
            payload, payload_bytes, priority
        FROM copies
        RETURNING seq, CASE WHEN routes[1] < 0 THEN lane END AS key_lane, headers ->> 'tenant' AS tenant,
            coalesce(priority, 0) AS priority, expires_at
    ), owed AS (
        INSERT INTO run (route, lane, first_seq, last_seq, size, due, epoch, expires_at, priority, tenant)
        SELECT delivery, coalesce(key_lane, max(seq)), min(seq), max(seq), count(*),
            moment - (base + cardinality(seqs) - min(seq)) * interval '1 microsecond', its_epoch, min(expires_at),
            (min(ARRAY[seq, priority]))[2], min(tenant COLLATE "C")
        FROM logged GROUP BY key_lane, CASE WHEN key_lane IS NULL THEN tenant END, CASE WHEN key_lane IS NULL THEN priority END
        ORDER BY 2 -- whoever waits for runs locks them in this order
        ON CONFLICT (route, lane, epoch) DO UPDATE SET last_seq = excluded.last_seq, size = run.size + excluded.size,
            expires_at = least(run.expires_at, excluded.expires_at)
        RETURNING priority, tenant, due, first_seq
    ), ticketed AS (
        INSERT INTO ticket (route, epoch, priority, tenant, due)
        SELECT delivery, its_epoch, priority, tenant, min(due) FROM owed WHERE first_seq > base GROUP BY priority, tenant
    )
    -- A large payload was counted with its original.
    SELECT bytes + coalesce(sum((size - coalesce(payload_size, 0))::bigint * cardinality(audience)), 0),
        (SELECT array_agg(payload_id) FROM original, unnest(audience) WHERE payload_id IS NOT NULL)
    INTO bytes, payloads FROM original;
    PERFORM share_payloads(payloads);
    bytes := setval('log_bytes', bytes);
    base := setval('last_seq', base + cardinality(seqs));
    INSERT INTO outbox (topic) SELECT NULL WHERE false; -- for its trigger, which wakes idle hosts
END $$;

-- Copies each message for the endpoint in the same place of the other arrays. Needs the intake lock.
CREATE OR REPLACE FUNCTION {schema}.copy_for_endpoints(route_name text, seqs bigint[], endpoints uuid[], one_keys boolean[])
RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    delivery integer := required_route(route_name || '-delivery');
BEGIN
    IF true = ANY(one_keys) THEN -- such an endpoint may have older copies in the outbox, from version 1
        PERFORM enqueue_copies(delivery, array_agg(seq), array_agg(endpoint), one_key => true, keep_expiry => true)
        FROM unnest(seqs, endpoints, one_keys) pair(seq, endpoint, one_key) WHERE one_key;
        SELECT array_agg(seq), array_agg(endpoint) INTO seqs, endpoints
        FROM unnest(seqs, endpoints, one_keys) pair(seq, endpoint, one_key) WHERE NOT one_key;
    END IF;
    IF seqs <> '{}' THEN
        PERFORM log_copies(delivery, seqs, endpoints);
    END IF;
END $$;
