-- Exactly-once effects: a handler's transaction starts by taking the message's receipt.

-- Once false it stays false, since a run is never rewound.
CREATE OR REPLACE FUNCTION {schema}.is_owed(route_id integer, its_seq bigint) RETURNS boolean
LANGUAGE plpgsql STABLE {pinned} AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM message m, unnest(m.routes) signed, run_owing(signed, m.lane, m.seq)
        WHERE m.seq = its_seq AND abs(signed) = route_id);
END $$;

CREATE OR REPLACE FUNCTION {schema}.refuse_commit() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RAISE invalid_transaction_termination USING MESSAGE =
        'a handler cannot COMMIT: the relay does when it returns. Nothing was committed';
END $$;

-- Returns whether the handler is to run. While another worker has the receipt uncommitted, it fails with
-- lock_not_available. A message that is not from the log, as in a test, has `its_seq` 0 and takes none.
CREATE OR REPLACE FUNCTION {schema}.take_receipt(route_name text, its_seq bigint, timeout_ms integer, wait_ms integer)
RETURNS boolean LANGUAGE plpgsql {pinned} AS $$
DECLARE
    route_id integer := (SELECT id FROM route WHERE name = route_name);
    usual_wait text := current_setting('lock_timeout');
BEGIN
    -- A frozen or vanished worker must not keep the receipt, or the handler's locks, for ever.
    PERFORM set_config('statement_timeout', timeout_ms::text, true),
        set_config('idle_in_transaction_session_timeout', timeout_ms::text, true),
        set_config('tcp_keepalives_idle', '6', true), set_config('tcp_keepalives_interval', '3', true),
        set_config('tcp_keepalives_count', '3', true);
    IF its_seq > 0 THEN
        PERFORM set_config('lock_timeout', wait_ms::text, true);
        INSERT INTO receipt SELECT its_seq, route_id WHERE route_id IS NOT NULL ON CONFLICT DO NOTHING;
        IF NOT FOUND THEN
            RETURN false;
        END IF;
        -- A later statement. A worker that wakes long after it was taken for dead finds the receipt pruned.
        IF NOT is_owed(route_id, its_seq) THEN
            RETURN false;
        END IF;
        PERFORM set_config('lock_timeout', usual_wait, true);
    END IF;
    -- A commit runs a held cursor's query, so it fails unless this is closed first.
    EXECUTE 'DECLARE relay_commits CURSOR WITH HOLD FOR SELECT refuse_commit()';
    RETURN true;
END $$;

-- Whether a dead letter's handler has committed after all. Inserting waits for one that still might.
CREATE OR REPLACE FUNCTION {schema}.has_receipt(route_id integer, its_seq bigint) RETURNS boolean
LANGUAGE plpgsql {pinned} AS $$
BEGIN
    INSERT INTO receipt VALUES (its_seq, route_id) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        RETURN true;
    END IF;
    DELETE FROM receipt WHERE route = route_id AND seq = its_seq;
    RETURN false;
END $$;

-- Looks at the next `step` receipts, and deletes those whose message is neither owed nor a dead letter.
-- It moves the position on, to NULL at the end.
CREATE OR REPLACE FUNCTION {schema}.prune_receipts(INOUT at_route integer, INOUT at_seq bigint, step integer)
LANGUAGE plpgsql {pinned} AS $$
BEGIN
    WITH next AS (
        SELECT ctid AS place, route, seq FROM receipt WHERE (route, seq) > (at_route, at_seq)
        ORDER BY route, seq LIMIT step FOR UPDATE SKIP LOCKED
    ), pruned AS (
        DELETE FROM receipt WHERE ctid = ANY(ARRAY(
            SELECT place FROM next WHERE NOT is_owed(route, seq)
                AND NOT EXISTS (SELECT FROM dead_letter d WHERE d.route = next.route AND d.seq = next.seq OFFSET 0)))
    )
    SELECT route, seq INTO at_route, at_seq FROM next ORDER BY route, seq OFFSET step - 1;
END $$;
