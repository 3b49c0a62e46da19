-- What follows a change to an endpoint, done in the relay's own transactions, and retention.

-- Ends the back-offs of an endpoint's messages, and retries its dead letters. Returns whether that is done.
CREATE OR REPLACE FUNCTION {schema}.retry_endpoint(asked {schema}.endpoint_chore, step integer) RETURNS boolean
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    dead bigint[] := ARRAY(
        SELECT seq FROM endpoint_dead_letters(asked.delivery, asked.endpoint) WHERE died_at <= asked.at ORDER BY seq LIMIT step);
    waiting bigint[] := ARRAY(
        SELECT lane FROM endpoint_runs(asked.delivery, asked.endpoint)
        WHERE due > clock_timestamp() AND due < 'infinity' AND worker IS NULL LIMIT step);
BEGIN
    PERFORM resolve_dead(array_fill(asked.delivery, ARRAY[cardinality(dead)]), dead, true);
    -- These are not in the order of locking, so none may be waited for.
    UPDATE run SET due = clock_timestamp(), attempts = 0 WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM run WHERE route = asked.delivery AND lane = ANY(waiting) AND due < 'infinity' AND worker IS NULL
        FOR UPDATE SKIP LOCKED));
    RETURN greatest(cardinality(dead), cardinality(waiting)) < step;
END $$;

-- Deletes some of what a removed endpoint left. Returns whether all is gone, or NULL if workers have the rest.
CREATE OR REPLACE FUNCTION {schema}.clear_endpoint(asked {schema}.endpoint_chore, step integer) RETURNS boolean
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    seqs bigint[] := ARRAY(SELECT seq FROM endpoint_dead_letters(asked.delivery, asked.endpoint) LIMIT step);
    owed run;
    room integer := step;
BEGIN
    IF resolve_dead(array_fill(asked.delivery, ARRAY[cardinality(seqs)]), seqs, false) > 0 THEN
        RETURN false;
    END IF;
    FOR owed IN
        SELECT * FROM run WHERE route = asked.delivery AND worker IS NULL AND lane = ANY(ARRAY(
            SELECT lane FROM endpoint_runs(asked.delivery, asked.endpoint) WHERE worker IS NULL LIMIT step / 4))
        FOR UPDATE SKIP LOCKED
    LOOP
        seqs := ARRAY(SELECT seq FROM messages_of(owed.route, owed.lane, owed.first_seq, owed.last_seq) LIMIT room);
        PERFORM drop_messages(owed.route, seqs, 'purged');
        PERFORM shrink(owed, cardinality(seqs));
        room := room - greatest(cardinality(seqs), 1);
        EXIT WHEN room <= 0;
    END LOOP;
    DELETE FROM endpoint_missed WHERE endpoint = asked.endpoint AND seq = ANY(ARRAY(
        SELECT seq FROM endpoint_missed WHERE endpoint = asked.endpoint LIMIT 10 * step));
    IF FOUND OR room < step OR prune_attempts(asked.endpoint, 'infinity', 10 * step) > 0 THEN
        RETURN false;
    ELSIF EXISTS (SELECT FROM endpoint_runs(asked.delivery, asked.endpoint)) THEN
        RETURN NULL;
    END IF;
    DELETE FROM tenant_limit WHERE route = asked.delivery AND tenant = asked.endpoint::text;
    DELETE FROM tenant_allowance WHERE route = asked.delivery AND tenant = asked.endpoint::text;
    RETURN true;
END $$;

-- One step of an endpoint's chores, and then of recovering what it missed. Returns whether to call again now.
CREATE OR REPLACE FUNCTION {schema}.tend_endpoint(endpoint_id uuid, step integer) RETURNS boolean
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    asked endpoint_chore;
    done boolean;
BEGIN
    IF NOT EXISTS (SELECT FROM endpoint_chore WHERE endpoint = endpoint_id) THEN
        RETURN EXISTS (SELECT FROM endpoint WHERE id = endpoint_id AND is_behind AND disabled_at IS NULL)
            AND recover_endpoint(endpoint_id, step);
    END IF;
    PERFORM lock_for_operator();
    SELECT * INTO asked FROM endpoint_chore WHERE endpoint = endpoint_id ORDER BY at DESC LIMIT 1;
    done := NOT FOUND OR CASE asked.chore WHEN 'retry' THEN retry_endpoint(asked, step) ELSE clear_endpoint(asked, step) END;
    DELETE FROM endpoint_chore WHERE done AND endpoint = endpoint_id AND at <= asked.at;
    RETURN done IS NOT NULL;
END $$;

-- Deletes up to `step` of an endpoint's attempts from before a time. Returns how many.
CREATE OR REPLACE FUNCTION {schema}.prune_attempts(endpoint_id uuid, before timestamptz, step integer) RETURNS integer
LANGUAGE plpgsql {pinned} AS $$
BEGIN
    DELETE FROM endpoint_attempt WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM endpoint_attempt WHERE endpoint = endpoint_id AND at < before LIMIT step FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS step = ROW_COUNT;
    RETURN step;
END $$;

-- One step of retention for a route's endpoints, and for removed ones whose attempts were recorded late.
-- It goes on from `at_endpoint`, which is moved on, and is NULL at the end.
CREATE OR REPLACE FUNCTION {schema}.prune_endpoints(route_name text, keep_seconds float8, step integer, INOUT at_endpoint uuid)
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    too_old timestamptz := now() - make_interval(secs => least(keep_seconds, 1e10));
    e endpoint;
    lost integer;
BEGIN
    -- Of messages that were cancelled, purged or erased in the middle of their fan-out.
    DELETE FROM fan_out_progress WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM fan_out_progress WHERE NOT EXISTS (SELECT FROM owed_id(route, seq))
        ORDER BY route, seq FOR UPDATE SKIP LOCKED));
    LOOP
        SELECT * INTO e FROM endpoint WHERE id = at_endpoint;
        IF NOT FOUND OR e.route = route_name THEN
            step := step - prune_attempts(at_endpoint, CASE WHEN FOUND THEN too_old ELSE 'infinity' END, step);
        END IF;
        IF e.is_behind AND step > 0 AND EXISTS (SELECT FROM endpoint WHERE id = e.id FOR NO KEY UPDATE SKIP LOCKED) THEN
            DELETE FROM endpoint_missed WHERE ctid = ANY(ARRAY(
                SELECT place FROM (SELECT ctid AS place, seq FROM endpoint_missed WHERE endpoint = e.id ORDER BY seq LIMIT step) oldest
                WHERE NOT EXISTS (SELECT FROM message WHERE seq = oldest.seq OFFSET 0)));
            GET DIAGNOSTICS lost = ROW_COUNT;
            UPDATE endpoint SET unrecoverable = unrecoverable + lost WHERE id = e.id AND lost > 0;
            step := step - lost;
        END IF;
        EXIT WHEN step <= 0;
        at_endpoint := least(
            (SELECT id FROM endpoint WHERE id > at_endpoint ORDER BY id LIMIT 1),
            (SELECT endpoint FROM endpoint_attempt WHERE endpoint > at_endpoint ORDER BY endpoint LIMIT 1));
        step := step - CASE WHEN e.is_behind THEN 500 ELSE 20 END; -- what a look costs, in rows deleted
        EXIT WHEN step <= 0 OR at_endpoint IS NULL;
    END LOOP;
END $$;
