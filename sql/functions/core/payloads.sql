-- A payload that many copies of a message share is stored once, and the copies point at it.

-- The payload of any row of the outbox or the log.
CREATE OR REPLACE FUNCTION {schema}.payload_of(own json, shared uuid) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF shared IS NULL THEN
        RETURN own;
    END IF;
    RETURN (SELECT payload FROM {schema}.shared_payload WHERE id = shared);
END $$;

CREATE OR REPLACE FUNCTION {schema}.bytes_of(own bytea, shared uuid) RETURNS bytea LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF shared IS NULL THEN
        RETURN own;
    END IF;
    RETURN (SELECT payload_bytes FROM {schema}.shared_payload WHERE id = shared);
END $$;

CREATE OR REPLACE FUNCTION {schema}.shared_size(shared uuid) RETURNS integer LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT size FROM {schema}.shared_payload WHERE id = shared);
END $$;

-- Returns the `shared_payload` for copies of a logged message that this transaction puts in the outbox.
CREATE OR REPLACE FUNCTION {schema}.share_payload(its_seq bigint, OUT shared uuid) LANGUAGE plpgsql {pinned} AS $$
BEGIN
    INSERT INTO shared_payload (message_id, size, payload, payload_bytes)
    SELECT m.id, m.size, payload_of(m.payload, m.shared_payload), bytes_of(m.payload_bytes, m.shared_payload)
    FROM message m WHERE seq = its_seq RETURNING id INTO shared;
END $$;

-- Deletes those of some shared payloads that no message points at, and returns how many.
CREATE OR REPLACE FUNCTION {schema}.delete_unshared(ids uuid[], OUT deleted integer) LANGUAGE plpgsql {pinned} AS $$
BEGIN
    -- One snapshot, so a copy on its way from the outbox to the log is seen in one of them.
    DELETE FROM shared_payload WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM shared_payload s WHERE id = ANY(ids)
            AND NOT EXISTS (SELECT FROM outbox o WHERE o.shared_payload = s.id OFFSET 0)
            AND NOT EXISTS (
                SELECT FROM message m WHERE seq BETWEEN s.first_seq AND s.last_seq AND m.shared_payload = s.id OFFSET 0)
        FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS deleted = ROW_COUNT;
END $$;

-- A logged message's content, with its payload in place though it be shared. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.whole_message(seq bigint) RETURNS TABLE (
    created_at timestamptz, id uuid, topic text, key text, headers jsonb, payload json, payload_bytes bytea,
    priority smallint, expires_at timestamptz, lane bigint
) LANGUAGE sql STABLE AS $$
    SELECT m.created_at, m.id, m.topic, m.key, m.headers, coalesce(m.payload, s.payload),
        coalesce(m.payload_bytes, s.payload_bytes), m.priority, m.expires_at, m.lane
    FROM {schema}.message m LEFT JOIN {schema}.shared_payload s ON s.id = m.shared_payload WHERE m.seq = $1 OFFSET 0
$$;
