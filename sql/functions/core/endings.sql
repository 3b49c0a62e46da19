-- How a message ends on a route, and the record of it.
--
-- Each ending also sets `watched.ending`, in the same transaction and only once. That is how a feature
-- learns of the endings of the messages on which it set a `watch`.
-- needs: core/states

CREATE OR REPLACE FUNCTION {schema}.end_watches(route_id integer, seqs bigint[], how text) RETURNS void
LANGUAGE plpgsql {pinned} AS $$
BEGIN
    UPDATE watched SET ending = how WHERE ctid = ANY(ARRAY(
        SELECT place FROM unnest(seqs) ended(its_seq), LATERAL (
            SELECT ctid AS place FROM watched WHERE seq = its_seq AND route = route_id AND ending IS NULL
            ORDER BY seq, route OFFSET 0) w))
        AND (ending IS NULL) IS TRUE;
END $$;

-- Records that stretches of runs were delivered, but for the seqs that `excepted` lists for their route.
-- Runs under its caller's settings.
CREATE OR REPLACE FUNCTION {schema}.record_deliveries(
    route_ids integer[], lanes bigint[], firsts bigint[], lasts bigint[], excepted jsonb, any_watched boolean
) RETURNS void LANGUAGE plpgsql SET lock_timeout = '20ms' AS $$
BEGIN
    IF any_watched THEN
        SET LOCAL lock_timeout = '700ms';
        PERFORM end_watches(route, ARRAY(SELECT unnest(seqs) EXCEPT SELECT unnest((excepted ->> route::text)::bigint[])), 'delivered')
        FROM (
            SELECT s.route, array_agg(m.seq) AS seqs
            FROM unnest(route_ids, lanes, firsts, lasts) s(route, lane, first, last), messages_of(s.route, s.lane, first, last) m
            GROUP BY 1
        ) delivered;
        SET LOCAL lock_timeout = '20ms';
    END IF;
    BEGIN
        INSERT INTO delivery (route, at, first_seq, last_seq, lanes, firsts, lasts, but_for)
        SELECT route, clock_timestamp(), min(first), max(last), array_agg(lane), array_agg(first), array_agg(last),
            (excepted ->> route::text)::bigint[]
        FROM unnest(route_ids, lanes, firsts, lasts) s(route, lane, first, last) WHERE first <= last GROUP BY route
        ON CONFLICT DO NOTHING;
    EXCEPTION WHEN lock_not_available OR insufficient_resources THEN
        NULL; -- knowing when is not worth holding up deliveries
    END;
END $$;

-- `failed` is a JSON array of outcomes, whose `nth` is a place in `route_ids`. Runs under its caller's settings.
CREATE OR REPLACE FUNCTION {schema}.record_attempts_of(who text, its_host text, failed json, route_ids integer[])
RETURNS void LANGUAGE plpgsql SET lock_timeout = '20ms' AS $$
BEGIN
    INSERT INTO attempt (id, route, seq, slot, number, at, seconds, worker, host, error, traceback)
    SELECT m.id, route_ids[nth], m.seq, attempts % 10, attempts, clock_timestamp(), seconds, who, its_host,
        left(error, 2000), right(traceback, 8192)
    FROM json_to_recordset(failed) f(nth integer, seq bigint, attempts integer, seconds float8, error text, traceback text)
        JOIN message m ON m.seq = f.seq
    ON CONFLICT (id, route, seq, slot) DO UPDATE SET number = excluded.number, at = excluded.at, seconds = excluded.seconds,
        worker = excluded.worker, host = excluded.host, error = excluded.error, traceback = excluded.traceback;
EXCEPTION WHEN lock_not_available OR insufficient_resources THEN
    NULL; -- the run still has the last error
END $$;

-- Makes the first message of a locked, unclaimed run a dead letter.
CREATE OR REPLACE FUNCTION {schema}.bury(owed {schema}.run, its_fingerprint text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    holds boolean;
BEGIN
    INSERT INTO dead_letter (route, seq, held_lane, attempts, error, fingerprint, failures, lane, expires_at, {content})
    SELECT owed.route, owed.first_seq,
        -- A message that has a key and is in a range is a lone one.
        (SELECT owed.lane FROM route r WHERE r.id = owed.route AND dead_holds_key
            AND (is_key(owed.lane) OR ordered AND m.lane IS NOT NULL)),
        owed.attempts, owed.error, its_fingerprint,
        (SELECT jsonb_agg(to_jsonb(a) - '{id,route,seq,slot}'::text[] ORDER BY at) FROM attempt a
            WHERE a.id = m.id AND a.route = owed.route AND a.seq = owed.first_seq),
        m.lane, expires_at, {content}
    FROM whole_message(owed.first_seq) m RETURNING held_lane IS NOT NULL INTO holds;
    IF owed.watched THEN
        PERFORM end_watches(owed.route, ARRAY[owed.first_seq], 'dead');
    END IF;
    IF holds THEN
        UPDATE run SET due = held() WHERE route = owed.route AND lane = owed.lane AND epoch = owed.epoch;
    ELSE
        PERFORM skip_first(owed);
    END IF;
END $$;

-- Adds rows to `dropped`, and counts them.
CREATE OR REPLACE FUNCTION {schema}.record_drops(records {schema}.dropped[]) RETURNS void LANGUAGE plpgsql {pinned} AS $$
BEGIN
    INSERT INTO dropped SELECT * FROM unnest(records) ON CONFLICT DO NOTHING;
    INSERT INTO drop_count (route, how, messages) SELECT route, how, count(*) FROM unnest(records) GROUP BY 1, 2;
END $$;

CREATE OR REPLACE FUNCTION {schema}.as_dropped(
    id uuid, topic text, route integer, seq bigint, how text, repeats uuid DEFAULT NULL
) RETURNS {schema}.dropped LANGUAGE sql AS $$
    SELECT ROW($1, $4, clock_timestamp(), $3, $6, $5, $2)::{schema}.dropped
$$;

-- Takes logged messages away from a route, which stays in their `routes` where no run sees it.
CREATE OR REPLACE FUNCTION {schema}.withdraw(route_id integer, seqs bigint[], how text) RETURNS {schema}.dropped[]
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    records dropped[];
BEGIN
    WITH withdrawn AS (
        UPDATE message SET routes = CASE WHEN route_id = no_route() THEN ARRAY[no_route()] ELSE
            array_replace(array_replace(routes, in_key_order(route_id), route_id), route_id, withdrawn_from(route_id)) END
        WHERE seq = ANY(seqs) RETURNING id, topic, seq
    )
    SELECT array_agg(as_dropped(id, topic, route_id, seq, how)) INTO records FROM withdrawn;
    RETURN records;
END $$;

-- Ends messages that a route owes. The caller has locked their runs, and then calls `shrink` for each.
CREATE OR REPLACE FUNCTION {schema}.drop_messages(route_id integer, seqs bigint[], how text) RETURNS void
LANGUAGE plpgsql {pinned} AS $$
BEGIN
    PERFORM record_drops(withdraw(route_id, seqs, how)), end_watches(route_id, seqs, how) WHERE seqs <> '{}';
END $$;

-- Sets a locked run right after `gone` of its messages were dropped or deleted.
CREATE OR REPLACE FUNCTION {schema}.shrink(owed {schema}.run, gone bigint) RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    lost_first boolean := NOT EXISTS (SELECT FROM messages_of(owed.route, owed.lane, owed.first_seq, owed.first_seq));
BEGIN
    UPDATE run SET size = size - gone + lost_first::integer
    WHERE route = owed.route AND lane = owed.lane AND epoch = owed.epoch AND gone > lost_first::integer;
    IF lost_first THEN
        PERFORM skip_first(owed);
    END IF;
END $$;

-- Ends messages that are still in the outbox, and returns how many there were. Erased ones leave no record.
CREATE OR REPLACE FUNCTION {schema}.drop_rows(places tid[], how text) RETURNS integer LANGUAGE plpgsql {pinned} AS $$
DECLARE
    records dropped[];
    payloads uuid[];
BEGIN
    WITH gone AS (
        DELETE FROM outbox WHERE ctid = ANY(places) RETURNING id, position, topic, headers, dedupe_key, watch, payload_id
    ), watching AS (
        INSERT INTO watched (watch, part, id, route, ending)
        SELECT watch, position, id, no_route(), how FROM gone WHERE watch IS NOT NULL
    )
    SELECT array_agg(as_dropped(id, topic, no_route(), 0, how, repeats)),
        array_agg(payload_id) FILTER (WHERE payload_id IS NOT NULL)
    INTO records, payloads FROM gone LEFT JOIN LATERAL (
        SELECT d.id AS repeats FROM dedupe d
        WHERE how = 'duplicate' AND d.key = scoped_dedupe_key(topic, tenant_in(headers), dedupe_key) OFFSET 0
    ) original ON true;
    IF payloads IS NOT NULL THEN
        INSERT INTO dropped_payload (id) SELECT unnest(payloads);
    END IF;
    IF how <> 'erased' THEN
        PERFORM record_drops(records);
    END IF;
    RETURN coalesce(cardinality(records), 0);
END $$;

-- It may quote the payload. Attempts and dead letters each name routes, since either can outlast the other.
CREATE OR REPLACE FUNCTION {schema}.erase_last_errors(route_ids integer[]) RETURNS void LANGUAGE plpgsql {pinned} AS $$
BEGIN
    UPDATE route SET last_error = 'erased with its message' WHERE id = ANY(route_ids) AND last_error IS NOT NULL;
END $$;

-- Deletes what was recorded about messages that have just been erased. `seqs` are those that were in the log.
CREATE OR REPLACE FUNCTION {schema}.forget(ids uuid[], seqs bigint[]) RETURNS void LANGUAGE plpgsql {pinned} AS $$
BEGIN
    PERFORM erase_last_errors(ARRAY(SELECT route FROM attempt WHERE id = ANY(ids)));
    DELETE FROM attempt WHERE id = ANY(ids);
    DELETE FROM dropped WHERE id = ANY(ids);
    UPDATE watched SET ending = 'erased' WHERE seq = ANY(seqs) AND ending IS NULL;
    PERFORM release_dropped_payloads(NULL);
END $$;

CREATE OR REPLACE FUNCTION {schema}.forget_route() RETURNS trigger LANGUAGE plpgsql {scanning} AS $$
BEGIN
    UPDATE watched SET ending = 'removed' WHERE route = OLD.id AND ending IS NULL;
    DELETE FROM attempt WHERE route = OLD.id;
    DELETE FROM ticket WHERE route = OLD.id;
    DELETE FROM tenant_allowance WHERE route = OLD.id;
    DELETE FROM drop_count WHERE route = OLD.id;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER forget_route AFTER DELETE ON {schema}.route FOR EACH ROW EXECUTE FUNCTION {schema}.forget_route();
