-- What a worker calls to get messages.

-- The claimed runs and their messages, column by column. Messages past the byte budget are left unread.
-- What few messages have is listed for those alone. Large payloads are only named: rows carry them far
-- more cheaply than an array does, so the worker reads them with a plain SELECT.
CREATE OR REPLACE FUNCTION {schema}.read(claims {schema}.run[], byte_budget bigint) RETURNS record
LANGUAGE plpgsql {pinned} SET lock_timeout = '700ms' AS $$
DECLARE
    got record;
BEGIN
    SELECT runs.*, messages.*, date_part('epoch', clock_timestamp()) INTO got
    FROM (
        SELECT array_agg(route), array_agg(lane), array_agg(attempts), array_agg(crashes), array_agg(suspicion),
            array_agg(width)
        FROM unnest(claims)
    ) runs, (
        SELECT array_agg(nth), array_agg(seq), array_agg(topic), array_agg(key), array_agg(headers::text),
            array_agg(payload), array_agg(payload_bytes), array_agg(id::text), array_agg(date_part('epoch', created_at)),
            array_agg(seq) FILTER (WHERE is_rare), array_agg(priority) FILTER (WHERE is_rare),
            array_agg(date_part('epoch', expires_at)) FILTER (WHERE is_rare),
            array_agg(payload_id::text) FILTER (WHERE payload_id IS NOT NULL)
        FROM (
            SELECT c.ordinality::integer AS nth, m.*,
                m.priority <> 0 OR m.expires_at IS NOT NULL AS is_rare,
                sum(m.size) OVER (ROWS UNBOUNDED PRECEDING) - m.size AS bytes_before
            FROM unnest(claims) WITH ORDINALITY c,
                LATERAL (
                    SELECT seq, size, expires_at, payload_id, {content}
                    FROM messages_of(c.route, c.lane, c.first_seq, c.last_seq) LIMIT c.claimed) m
        ) sized WHERE bytes_before < byte_budget
    ) messages;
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
