-- What the sources that read a broker call. A batch is a JSON array, in which `n` numbers the messages, and a body is
-- either `payload`, its JSON text, or `base64`.

CREATE OR REPLACE FUNCTION {schema}.unpack(batch json)
RETURNS TABLE (
    n integer, id uuid, topic text, key text, dedupe_key text, headers jsonb, payload text, base64 text, fault text
) LANGUAGE sql IMMUTABLE AS $$
    SELECT * FROM json_to_recordset(batch) AS m (
        n integer, id uuid, topic text, key text, dedupe_key text, headers jsonb, payload text, base64 text, fault text)
$$;

-- Stores each message in the outbox, or in `refused` with the reason, and returns the reasons.
CREATE OR REPLACE FUNCTION {schema}.receive(source_name text, batch json) RETURNS text[]
LANGUAGE plpgsql {scanning} AS $$
DECLARE
    m record;
    reasons text[] := '{}';
BEGIN
    PERFORM commit_durably(); -- the sender's copy is about to be acknowledged away
    BEGIN
        INSERT INTO outbox (id, topic, key, dedupe_key, headers, payload, payload_bytes)
        SELECT id, CASE WHEN fault IS NULL THEN topic END, key, dedupe_key, headers, payload::json,
            decode(base64, 'base64')
        FROM unpack(batch) ORDER BY n;
        RETURN reasons;
    EXCEPTION WHEN integrity_constraint_violation OR data_exception OR program_limit_exceeded THEN
        NULL; -- one at a time, to find which
    END;

    FOR m IN SELECT * FROM unpack(batch) ORDER BY n LOOP
        BEGIN
            INSERT INTO outbox (id, topic, key, dedupe_key, headers, payload, payload_bytes)
            SELECT m.id, m.topic, m.key, m.dedupe_key, m.headers, m.payload::json, decode(m.base64, 'base64')
            WHERE m.fault IS NULL;
        EXCEPTION WHEN integrity_constraint_violation OR data_exception OR program_limit_exceeded THEN
            m.fault := SQLERRM;
        END;
        IF m.fault IS NOT NULL THEN
            reasons := reasons || m.fault;
            INSERT INTO refused (source, reason, id, topic, key, headers, body)
            VALUES (source_name, m.fault, m.id, m.topic, m.key, m.headers,
                coalesce(convert_to(m.payload, 'UTF8'), decode(m.base64, 'base64')));
        END IF;
    END LOOP;
    RETURN reasons;
END $$;

-- How many messages wait where those with these topics go, counted no further than needed.
-- Other routes do not count, nor do keys that a dead letter holds: neither may stop a source.
CREATE OR REPLACE FUNCTION {schema}.backlog(their_topics text[], enough integer) RETURNS bigint
LANGUAGE plpgsql {pinned} AS $$
BEGIN
    RETURN (
        SELECT count(*) FROM (SELECT FROM outbox WHERE deliver_at IS NULL OR deliver_at <= created_at LIMIT enough) o
    ) + (
        SELECT count(*) FROM (
            SELECT FROM message WHERE routes = '{}' AND EXISTS (
                SELECT FROM unnest(their_topics) theirs
                WHERE NOT EXISTS (SELECT FROM route WHERE takes(theirs, likes, regexes))
            ) LIMIT enough
        ) unrouted
    ) + (
        SELECT coalesce(max((
            SELECT sum(size) FROM (
                SELECT size FROM run WHERE route = r.id AND suspicion < 2 AND due < 'infinity' LIMIT enough
            ) owed
        )), 0)
        FROM route r WHERE EXISTS (SELECT FROM unnest(their_topics) theirs WHERE takes(theirs, likes, regexes))
    );
END $$;
