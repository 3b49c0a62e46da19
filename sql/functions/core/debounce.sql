-- Of the outbox's rows with one topic, tenant and `debounce`, only the newest is delivered.
--
-- A producer drops the older ones that it can without waiting, so it never deadlocks. Intake drops the rest.

-- Called for a row that is about to be inserted. Returns the name.
CREATE OR REPLACE FUNCTION {schema}.supersede(its_topic text, its_headers jsonb, name text) RETURNS text
LANGUAGE plpgsql {pinned} AS $$
BEGIN
    -- In an older snapshot, a row that intake has since taken would fail the caller's transaction.
    IF name IS NOT NULL AND current_setting('transaction_isolation') = 'read committed' AND may_drop_rows() THEN
        PERFORM drop_rows(ARRAY(
            SELECT ctid FROM outbox WHERE topic = its_topic AND debounce = name AND tenant_in(headers) = tenant_in(its_headers)
            FOR UPDATE SKIP LOCKED), 'replaced');
    END IF;
    RETURN name;
END $$;

-- False for a producer that may only insert.
CREATE OR REPLACE FUNCTION {schema}.may_drop_rows() RETURNS boolean LANGUAGE plpgsql STABLE {pinned} AS $$
BEGIN
    RETURN has_table_privilege('outbox', 'SELECT') AND has_table_privilege('outbox', 'UPDATE')
        AND has_table_privilege('outbox', 'DELETE') AND has_table_privilege('dropped', 'INSERT')
        AND has_table_privilege('dropped_payload', 'INSERT');
END $$;

CREATE OR REPLACE FUNCTION {schema}.drop_superseded(places tid[]) RETURNS void LANGUAGE plpgsql {pinned} AS $$
BEGIN
    PERFORM drop_rows(ARRAY(
        SELECT older.place FROM (
            SELECT DISTINCT topic, debounce, tenant_in(headers) AS tenant FROM outbox
            WHERE ctid = ANY(places) AND debounce IS NOT NULL
        ) name, LATERAL (
            SELECT max(position) AS position FROM (
                SELECT position FROM outbox o
                WHERE o.topic = name.topic AND o.debounce = name.debounce AND tenant_in(o.headers) = name.tenant OFFSET 0) alike
        ) newest, LATERAL (
            SELECT ctid AS place FROM outbox o
            WHERE o.topic = name.topic AND o.debounce = name.debounce AND tenant_in(o.headers) = name.tenant
                AND o.position + 0 < newest.position
            FOR UPDATE SKIP LOCKED
        ) older), 'replaced');
END $$;

-- The way in from SQL. Returns the message's id.
CREATE OR REPLACE FUNCTION {schema}.debounce(
    name text, topic text, payload json, delay interval DEFAULT '0', key text DEFAULT NULL,
    headers jsonb DEFAULT NULL, priority integer DEFAULT 0, expires_at timestamptz DEFAULT NULL
) RETURNS uuid LANGUAGE plpgsql {pinned} AS $$
DECLARE
    new_id uuid := gen_random_uuid();
BEGIN
    IF (name <> '') IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = 'debounce needs a name, such as product-7';
    END IF;
    INSERT INTO outbox (id, topic, key, headers, payload, priority, deliver_at, expires_at, debounce)
    VALUES (new_id, topic, key, headers, payload, priority, clock_timestamp() + delay, expires_at,
        supersede(topic, headers, name));
    RETURN new_id;
END $$;
