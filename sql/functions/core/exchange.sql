-- What a worker calls to get messages.

-- The claimed runs and their messages, column by column. Messages past the byte budget are left unread.
-- A column that few messages use is NULL if none does, and a shared payload comes once.
CREATE OR REPLACE FUNCTION {schema}.read(claims {schema}.run[], byte_budget bigint) RETURNS record
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    got record;
BEGIN
    SELECT runs.*, nths, seqs, topics, keys, headers, payloads, binaries, ids, enqueued,
        CASE WHEN array_remove(priorities, NULL) <> '{}' THEN priorities END,
        CASE WHEN array_remove(expiries, NULL) <> '{}' THEN expiries END, date_part('epoch', clock_timestamp()),
        CASE WHEN shared_ids IS NOT NULL THEN shares::text[] END, shared.*
    INTO got FROM (
        SELECT array_agg(route), array_agg(lane), array_agg(attempts), array_agg(crashes), array_agg(suspicion),
            array_agg(width)
        FROM unnest(claims)
    ) runs, (
        SELECT array_agg(nth) AS nths, array_agg(seq) AS seqs, array_agg(topic) AS topics, array_agg(key) AS keys,
            array_agg(headers::text) AS headers, array_agg(payload) AS payloads, array_agg(payload_bytes) AS binaries,
            array_agg(id::text) AS ids, array_agg(date_part('epoch', created_at)) AS enqueued,
            array_agg(nullif(priority, 0)) AS priorities, array_agg(date_part('epoch', expires_at)) AS expiries,
            array_agg(shared_payload) AS shares
        FROM (
            SELECT *, sum(weight) OVER (ROWS UNBOUNDED PRECEDING) - weight AS bytes_before FROM (
                SELECT c.ordinality::integer AS nth, m.*, CASE WHEN shared_payload IS NULL THEN m.size
                    ELSE (SELECT s.size FROM shared_payload s WHERE s.id = m.shared_payload) END AS weight
                FROM unnest(claims) WITH ORDINALITY c,
                    LATERAL (SELECT * FROM messages_of(c.route, c.lane, c.first_seq, c.last_seq) LIMIT c.claimed) m
            ) weighed
        ) sized WHERE bytes_before < byte_budget
    ) messages, LATERAL (
        SELECT array_agg(id::text) AS shared_ids, array_agg(payload) AS shared_payloads, array_agg(payload_bytes) AS shared_binaries
        FROM shared_payload WHERE id = ANY(array_remove(shares, NULL))
    ) shared;
    RETURN got;
END $$;

-- Intake, claim and read in one round trip. It commits before it replies: a frozen worker that leaves a
-- large reply unread then holds no lock. Only a test that runs inside its own transaction turns `commits` off.
--
-- An intake that fails is undone, and `refusal` has its SQLSTATE and message. The claim goes ahead, since
-- delivering what is owed may be what frees a full disk.
CREATE OR REPLACE PROCEDURE {schema}.exchange(
    me text, my_session bigint, new_token bigint, intake_size integer, dedupe_seconds float8, patient boolean,
    route_ids integer[], wants integer[], slots integer[], only_lanes bigint[], suspected integer, byte_budget bigint,
    commits boolean, OUT joined boolean, OUT taken integer, OUT more boolean, OUT refusal text[], OUT batch record
) LANGUAGE plpgsql AS $$
DECLARE
    intake record;
    claims {schema}.run[];
BEGIN
    IF commits AND current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    IF intake_size > 0 THEN
        BEGIN
            intake := {schema}.intake(intake_size, dedupe_seconds, patient);
            taken := intake.taken;
            more := intake.more;
        EXCEPTION WHEN OTHERS THEN
            refusal := ARRAY[SQLSTATE, SQLERRM];
        END;
        -- A few messages share the claim's commit, for latency. More are released to other workers first.
        IF commits AND (taken > 16 OR more) THEN
            COMMIT AND CHAIN;
        END IF;
    END IF;
    claims := {schema}.claim(me, my_session, new_token, route_ids, wants, slots, suspected, only_lanes);
    joined := claims IS NOT NULL;
    IF cardinality(claims) > 0 THEN
        IF commits THEN
            COMMIT;
        END IF;
        batch := {schema}.read(claims, byte_budget);
    END IF;
END $$;
