-- A large payload goes to `large_payload` as it is enqueued, and rows of the outbox and the log point at it.
-- Whoever copies such a row calls `hold_payloads` and then `share_payloads`. Whoever deletes one, other than to
-- move it, calls `release_payloads` or adds it to `dropped_payload`.
-- needs: core/states

-- Below this size, a second write costs less than a row of its own.
CREATE OR REPLACE FUNCTION {schema}.is_large(payload json, bytes bytea) RETURNS boolean LANGUAGE sql STABLE
RETURN coalesce(pg_column_size(payload), pg_column_size(bytes)) > {large};

CREATE OR REPLACE FUNCTION {schema}.length_of(payload json, bytes bytea) RETURNS integer LANGUAGE sql STABLE
RETURN CASE WHEN payload IS NULL THEN octet_length(bytes)
    WHEN pg_column_compression(payload) IS NULL THEN pg_column_size(payload) -- needs no copy
    ELSE octet_length(payload::text) END;

-- Counts as having one row that points at it.
CREATE OR REPLACE FUNCTION {schema}.store_payload(its_payload json, its_bytes bytea, OUT stored uuid) LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO {schema}.large_payload (payload, payload_bytes) VALUES (its_payload, its_bytes) RETURNING id INTO stored;
END $$;

-- Producers need no rights on `large_payload`. A delayed message keeps its payload, since they may replace it.
CREATE OR REPLACE FUNCTION {schema}.set_payload_aside() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = {schema}, pg_temp AS $$
BEGIN
    IF is_prompt(NEW.deliver_at, NEW.created_at) AND num_nonnulls(NEW.payload, NEW.payload_bytes, NEW.payload_id) = 1 THEN
        NEW.payload_size := coalesce(octet_length(NEW.payload::text), octet_length(NEW.payload_bytes));
        NEW.payload_id := store_payload(NEW.payload, NEW.payload_bytes);
        NEW.payload := NULL;
        NEW.payload_bytes := NULL;
    END IF;
    RETURN NEW;
END $$;
REVOKE ALL ON FUNCTION {schema}.set_payload_aside() FROM PUBLIC;
-- Not by way of `is_large`: every INSERT would have to inline it.
CREATE OR REPLACE TRIGGER set_payload_aside BEFORE INSERT ON {schema}.outbox FOR EACH ROW
    WHEN (coalesce(pg_column_size(NEW.payload), pg_column_size(NEW.payload_bytes)) > {large})
    EXECUTE FUNCTION {schema}.set_payload_aside();

-- Keeps logged messages, and so their payloads, from being deleted. A later statement may then copy the pointers.
-- A message that was delayed, or is version 1's, has its large payload in its row until now.
CREATE OR REPLACE FUNCTION {schema}.hold_payloads(seqs bigint[]) RETURNS void LANGUAGE plpgsql {pinned} AS $$
BEGIN
    -- Locked first, since an UPDATE that had to wait would store the payload twice.
    PERFORM FROM message WHERE seq = ANY(seqs) AND is_large(payload, payload_bytes) FOR NO KEY UPDATE;
    IF FOUND THEN
        UPDATE message SET payload_id = store_payload(payload, payload_bytes), payload_size = length_of(payload, payload_bytes),
            payload = NULL, payload_bytes = NULL
        WHERE seq = ANY(seqs) AND is_large(payload, payload_bytes);
    END IF;
    PERFORM FROM message WHERE seq = ANY(seqs) AND payload_id IS NOT NULL FOR KEY SHARE;
END $$;

-- Counts one more row for each element.
CREATE OR REPLACE FUNCTION {schema}.share_payloads(ids uuid[]) RETURNS void LANGUAGE plpgsql STRICT {pinned} AS $$
BEGIN
    INSERT INTO payload_share SELECT id, count(*) FROM unnest(ids) id GROUP BY id ORDER BY id
    ON CONFLICT (id) DO UPDATE SET others = payload_share.others + excluded.others;
END $$;

-- Counts one row less for each element, and deletes the payloads that are left with none.
CREATE OR REPLACE FUNCTION {schema}.release_payloads(ids uuid[]) RETURNS void LANGUAGE plpgsql STRICT {pinned} AS $$
DECLARE
    spent uuid[];
BEGIN
    WITH shared AS (
        UPDATE payload_share s SET others = others - released.times
        FROM (SELECT id, count(*) AS times FROM unnest(ids) id GROUP BY id ORDER BY id) released
        WHERE s.id = released.id RETURNING s.id, others
    )
    SELECT ARRAY(SELECT unnest(ids) EXCEPT SELECT id FROM shared WHERE others >= 0), ARRAY(SELECT id FROM shared WHERE others < 0)
    INTO ids, spent;
    DELETE FROM payload_share WHERE id = ANY(spent);
    DELETE FROM large_payload WHERE id = ANY(ids);
END $$;

-- Releases up to `most` of `dropped_payload`, or all for NULL, and returns how many.
CREATE OR REPLACE FUNCTION {schema}.release_dropped_payloads(most integer) RETURNS integer LANGUAGE plpgsql {pinned} AS $$
DECLARE
    ids uuid[];
BEGIN
    WITH gone AS (
        DELETE FROM dropped_payload WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM dropped_payload ORDER BY id LIMIT most FOR UPDATE SKIP LOCKED))
        RETURNING id
    )
    SELECT array_agg(id) INTO ids FROM gone;
    PERFORM release_payloads(ids);
    RETURN coalesce(cardinality(ids), 0);
END $$;

-- The payload of any row of the outbox or the log.
CREATE OR REPLACE FUNCTION {schema}.payload_of(own json, its_id uuid) RETURNS json LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF its_id IS NULL THEN
        RETURN own;
    END IF;
    RETURN (SELECT payload FROM {schema}.large_payload WHERE id = its_id);
END $$;

CREATE OR REPLACE FUNCTION {schema}.bytes_of(own bytea, its_id uuid) RETURNS bytea LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF its_id IS NULL THEN
        RETURN own;
    END IF;
    RETURN (SELECT payload_bytes FROM {schema}.large_payload WHERE id = its_id);
END $$;

-- A logged message's content, with its payload in place. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.whole_message(seq bigint) RETURNS TABLE (
    created_at timestamptz, id uuid, topic text, key text, headers jsonb, payload json, payload_bytes bytea,
    priority smallint, expires_at timestamptz, lane bigint
) LANGUAGE sql STABLE AS $$
    SELECT m.created_at, m.id, m.topic, m.key, m.headers, coalesce(m.payload, p.payload),
        coalesce(m.payload_bytes, p.payload_bytes), m.priority, m.expires_at, m.lane
    FROM {schema}.message m LEFT JOIN {schema}.large_payload p ON p.id = m.payload_id WHERE m.seq = $1 OFFSET 0
$$;
