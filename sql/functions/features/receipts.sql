-- Exactly-once effects: a handler's transaction starts by taking the message's receipt.
-- Fanning out to endpoints leaves receipts too.
-- needs: operations/search

-- The id of the message at a place in the log, while the route owes it. A run is never rewound, so
-- once this returns nothing it always will.
CREATE OR REPLACE FUNCTION {schema}.owed_id(route_id integer, its_seq bigint) RETURNS SETOF uuid
LANGUAGE sql STABLE AS $$
    SELECT m.id FROM {schema}.message m, unnest(m.routes) signed, {schema}.run_owing(signed, m.lane, m.seq)
    WHERE m.seq = $2 AND abs(signed) = $1 OFFSET 0
$$;

CREATE OR REPLACE FUNCTION {schema}.refuse_commit() RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RAISE invalid_transaction_termination USING MESSAGE =
        'a handler cannot COMMIT: the relay does when it returns. Nothing was committed';
END $$;

-- Takes the messages' receipts, and returns the seqs of those that must not be handled. While another
-- worker has one of the receipts uncommitted, it fails with lock_not_available.
CREATE OR REPLACE FUNCTION {schema}.take_receipts(
    route_name text, seqs bigint[], ids uuid[], timeout_ms integer, wait_ms integer
) RETURNS bigint[] LANGUAGE plpgsql {pinned} AS $$
DECLARE
    route_id integer;
    usual_wait text := current_setting('lock_timeout');
    taken bigint[];
    stale bigint[];
    done bigint[] := '{}';
BEGIN
    -- A frozen or vanished worker must not keep the receipt, or the handler's locks, for ever.
    PERFORM set_config('statement_timeout', timeout_ms::text, true),
        set_config('idle_in_transaction_session_timeout', timeout_ms::text, true),
        set_config('tcp_keepalives_idle', '6', true), set_config('tcp_keepalives_interval', '3', true),
        set_config('tcp_keepalives_count', '3', true), set_config('lock_timeout', wait_ms::text, true),
        commit_durably();
    route_id := (SELECT id FROM route WHERE name = route_name);
    WITH new AS (
        INSERT INTO receipt SELECT seq, route_id FROM unnest(seqs) seq WHERE route_id IS NOT NULL
        ON CONFLICT DO NOTHING RETURNING seq
    )
    SELECT coalesce(array_agg(seq), '{}') INTO taken FROM new;
    -- A later statement. A worker that wakes long after it was taken for dead finds the receipt pruned.
    -- And if a crash of the server undid an intake, another message may now have this one's place.
    SELECT array_agg(seq), set_config('lock_timeout', usual_wait, true) INTO stale, usual_wait
    FROM unnest(seqs, ids) given(seq, id) WHERE id IS DISTINCT FROM (SELECT * FROM owed_id(route_id, seq) LIMIT 1);
    IF stale IS NOT NULL OR cardinality(taken) < cardinality(seqs) THEN
        DELETE FROM receipt WHERE route = route_id AND seq = ANY(stale) AND seq = ANY(taken);
        done := ARRAY(SELECT unnest(seqs) EXCEPT SELECT unnest(taken) UNION SELECT unnest(stale));
    END IF;
    -- A commit runs a held cursor's query, so it fails unless this is closed first.
    EXECUTE 'DECLARE relay_commits CURSOR WITH HOLD FOR SELECT refuse_commit()';
    RETURN done;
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
            SELECT place FROM next WHERE NOT EXISTS (SELECT FROM owed_id(route, seq))
                AND NOT EXISTS (SELECT FROM dead_letter d WHERE d.route = next.route AND d.seq = next.seq OFFSET 0)))
    )
    SELECT route, seq INTO at_route, at_seq FROM next ORDER BY route, seq OFFSET step - 1;
END $$;
