-- Intake moves outbox rows to the log and records what each route now owes. There is no cursor:
-- a late commit is a row that is still in the outbox.
--
-- Only `intake` is called from outside. The others run under its settings, since making them
-- afresh for each call would show in a message's latency.

-- The next rows in the order they were enqueued. A delayed message counts as enqueued when it came due.
CREATE OR REPLACE FUNCTION {schema}.next_rows(wanted integer, passed tid[], held_keys text[]) RETURNS tid[]
LANGUAGE plpgsql SET enable_sort = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    -- One statement, so that both kinds are read in one snapshot.
    RETURN (
        WITH ready AS NOT MATERIALIZED (
            SELECT * FROM ready_rows()
            WHERE passed IS NULL OR (place <> ALL(passed) AND (key = ANY(held_keys)) IS NOT TRUE) LIMIT wanted
        ), come_due AS (
            SELECT ctid AS place, position, deliver_at FROM outbox WHERE deliver_at > created_at AND deliver_at <= moment
                AND (passed IS NULL OR (ctid <> ALL(passed) AND (key = ANY(held_keys)) IS NOT TRUE))
            ORDER BY deliver_at, position LIMIT wanted
        )
        SELECT CASE WHEN NOT EXISTS (SELECT FROM come_due) THEN ARRAY(SELECT place FROM ready) ELSE ARRAY(
            SELECT place FROM (
                -- The running maximum keeps these in order even if the clock stepped back.
                SELECT place, position, max(created_at) OVER (ORDER BY position) AS enqueued FROM ready
                UNION ALL
                SELECT place, position, deliver_at FROM come_due
            ) both_kinds ORDER BY enqueued, position LIMIT wanted
        ) END);
END $$;

-- Deletes those of the locked rows whose dedupe key was seen within the window.
CREATE OR REPLACE FUNCTION {schema}.drop_duplicates(places tid[], window_seconds float8) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    WITH keyed AS (
        SELECT place, dedupe_key, row_number() OVER (PARTITION BY dedupe_key COLLATE "C" ORDER BY n) AS nth
        FROM unnest(places) WITH ORDINALITY picked(place, n) JOIN outbox ON outbox.ctid = place
        WHERE dedupe_key IS NOT NULL
    ), fresh AS (
        INSERT INTO dedupe SELECT dedupe_key, now() FROM keyed WHERE nth = 1
        ON CONFLICT (key) DO UPDATE SET taken_at = now()
        WHERE dedupe.taken_at < now() - make_interval(secs => window_seconds)
        RETURNING key
    )
    DELETE FROM outbox WHERE ctid = ANY(ARRAY(
        SELECT place FROM keyed WHERE nth > 1 OR dedupe_key NOT IN (SELECT key FROM fresh)));
END $$;

-- Moves locked rows to the log, in the order given, and returns how many. `lone` is from `lone_lanes`.
CREATE OR REPLACE FUNCTION {schema}.append(places tid[], their_topics text[], epochs jsonb, lone bigint[])
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    base bigint := coalesce(pg_sequence_last_value('last_seq'), 0);
    bytes_before bigint := coalesce(pg_sequence_last_value('log_bytes'), 0);
    moment timestamptz := clock_timestamp();
    -- Each topic's routes, as array literals. Where all topics have the same, no row needs to parse one.
    keyless jsonb;
    keyed jsonb;
    all_keyless integer[];
    all_keyed integer[];
    bytes bigint;
    -- Where many routes share a large intake, each would read past the others' messages. Then the
    -- keyless ones, which have no order to keep, are logged topic by topic, with a run for each topic.
    by_topic boolean := cardinality(their_topics) BETWEEN 4 AND cardinality(places) / 16;
BEGIN
    IF by_topic THEN
        by_topic := (SELECT count(*) >= 4 FROM jsonb_object_keys(epochs));
    END IF;
    IF by_topic THEN
        places := ARRAY(
            SELECT place FROM unnest(places) WITH ORDINALITY picked(place, n) JOIN outbox ON outbox.ctid = place
            ORDER BY CASE WHEN key IS NULL AND only_route IS NULL THEN topic END COLLATE "C" NULLS FIRST, n);
    END IF;
    SELECT jsonb_object_agg(topic, ids::text), jsonb_object_agg(topic, signed_ids::text),
        CASE WHEN count(*) = cardinality(their_topics) AND min(ids) = max(ids) THEN min(ids) END,
        CASE WHEN count(*) = cardinality(their_topics) AND min(ids) = max(ids) THEN min(signed_ids) END
    INTO keyless, keyed, all_keyless, all_keyed
    FROM (
        SELECT topic, array_agg(id) AS ids, array_agg(CASE WHEN ordered THEN -id ELSE id END) AS signed_ids
        FROM route, LATERAL (SELECT * FROM unnest(their_topics) topic WHERE takes(topic, likes, regexes) OFFSET 0) t
        GROUP BY topic
    ) audiences;

    WITH logged AS (
        INSERT INTO message
        SELECT base + n, lane_of(key), bytes_before, created_at, moment, id,
            -- 200 stands for the row's own columns and its index entries.
            200 + CASE WHEN payload IS NULL THEN octet_length(payload_bytes)
                WHEN pg_column_compression(payload) IS NULL THEN pg_column_size(payload) -- needs no copy
                ELSE octet_length(payload::text) END
                + octet_length(topic) + coalesce(octet_length(key), 0) + coalesce(octet_length(headers::text), 0),
            only_route IS NOT NULL,
            CASE WHEN only_route IS NOT NULL THEN ARRAY(
                    SELECT CASE WHEN ordered AND key IS NOT NULL THEN -r.id ELSE r.id END FROM route r WHERE r.id = only_route)
                WHEN key IS NULL OR (lone IS NOT NULL AND lane_of(key) IN (SELECT unnest(lone)))
                THEN coalesce(all_keyless, (keyless ->> topic)::integer[], '{}')
                ELSE coalesce(all_keyed, (keyed ->> topic)::integer[], '{}')
            END,
            topic, key, headers, payload, payload_bytes
        FROM unnest(places) WITH ORDINALITY picked(place, n) JOIN outbox ON outbox.ctid = place
        RETURNING seq, lane, routes, size, CASE WHEN by_topic AND key IS NULL AND NOT is_copy THEN topic END AS part
    ), owed AS (
        INSERT INTO run (route, lane, first_seq, last_seq, size, due, epoch)
        -- The microseconds keep the runs of one intake in the order of their first messages.
        SELECT abs(route), coalesce(key_lane, max(seq)), min(seq), max(seq), count(*),
            moment - (base + cardinality(places) - min(seq)) * interval '1 microsecond',
            (epochs -> abs(route)::text)::integer
        FROM (SELECT unnest(routes) AS route, seq, lane, part FROM logged) deliveries,
            LATERAL (SELECT CASE WHEN route < 0 THEN lane END AS key_lane) kind
        GROUP BY route, key_lane, part
        ORDER BY 1, 2 -- whoever waits for runs locks them in this order
        ON CONFLICT (route, lane, epoch) DO UPDATE SET last_seq = excluded.last_seq, size = run.size + excluded.size
    )
    SELECT coalesce(sum(size), 0) INTO bytes FROM logged;

    DELETE FROM outbox WHERE ctid = ANY(places);
    bytes := setval('log_bytes', bytes_before + bytes);
    RETURN setval('last_seq', base + cardinality(places)) - base;
END $$;

-- Whether the intake lock came free in time. Idle workers line up for it, so that in a backlog the next
-- intake starts the moment that the last one commits.
CREATE OR REPLACE FUNCTION {schema}.await_intake() RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '200ms' AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(lock_key('intake'));
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

-- Takes in up to `wanted` rows. `more` says that another intake would probably find some. `taken` is NULL
-- if another is under way, for which a `patient` caller first waits a little.
CREATE OR REPLACE FUNCTION {schema}.intake(
    wanted integer, dedupe_seconds float8, patient boolean DEFAULT false, OUT taken integer, OUT more boolean
) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    byte_limit CONSTANT bigint := 8e6;
    places tid[];
    locked tid[];
    passed tid[];
    held_keys text[];
    topics text[];
    bytes bigint;
    any_dedupe boolean;
    with_key bigint;
    epochs jsonb;
BEGIN
    more := false;
    -- One at a time, so the log has no gap that fills later. Whoever has the lock comes back for the rest.
    IF NOT pg_try_advisory_xact_lock(lock_key('intake')) AND NOT (patient AND await_intake()) THEN
        RETURN;
    END IF;
    taken := 0;
    SELECT jsonb_object_agg(id, epoch), coalesce(bool_or(unrouted_after IS NOT NULL OR history_after IS NOT NULL), false)
    INTO epochs, more FROM route;
    IF more THEN
        PERFORM catch_up(wanted);
        RETURN;
    END IF;

    FOR pass IN 1..20 LOOP
        places := next_rows(wanted, passed, held_keys);
        EXIT WHEN places = '{}';
        SELECT array_agg(place), array_agg(DISTINCT topic COLLATE "C"), sum(stored), bool_or(dedupe_key IS NOT NULL),
            count(key)
        INTO locked, topics, bytes, any_dedupe, with_key
        FROM (
            SELECT ctid AS place, topic, key, dedupe_key,
                coalesce(pg_column_size(payload), pg_column_size(payload_bytes)) AS stored
            FROM outbox WHERE ctid = ANY(places) FOR UPDATE SKIP LOCKED
        ) mine;
        more := cardinality(places) = wanted;

        IF locked IS NULL OR cardinality(locked) < cardinality(places) THEN
            -- A row that someone else has locked holds back the later rows of its key, and no others.
            SELECT array_agg(place ORDER BY n) FILTER (WHERE NOT held),
                passed || array_agg(place) FILTER (WHERE key IS NULL),
                held_keys || array_agg(DISTINCT key) FILTER (WHERE key IS NOT NULL)
            INTO places, passed, held_keys
            FROM (
                SELECT place, n, key, CASE WHEN key IS NULL THEN skipped
                    ELSE bool_or(skipped) OVER (PARTITION BY key ORDER BY n) END AS held
                FROM (
                    SELECT place, n, key, place NOT IN (SELECT unnest(locked)) AS skipped
                    FROM unnest(places) WITH ORDINALITY picked(place, n) LEFT JOIN outbox ON outbox.ctid = place
                ) tried
                -- A row that changed since it was picked has lost its place in line: pick again.
                WHERE cardinality(places) = (SELECT count(*) FROM outbox WHERE ctid = ANY(places))
            ) judged;
            passed := coalesce(passed, '{}');
            CONTINUE WHEN places IS NULL;
        END IF;

        IF bytes > byte_limit THEN
            more := true;
            places := ARRAY(
                SELECT place FROM (
                    SELECT place, n, sum(coalesce(pg_column_size(payload), pg_column_size(payload_bytes)))
                        OVER (ORDER BY n) AS total
                    FROM unnest(places) WITH ORDINALITY picked(place, n) JOIN outbox ON outbox.ctid = place
                ) sized WHERE total <= byte_limit OR n = 1 ORDER BY n);
        END IF;
        IF any_dedupe THEN
            PERFORM drop_duplicates(places, dedupe_seconds);
        END IF;
        -- For fewer keys, the look costs more than their runs.
        taken := append(places, topics, epochs, CASE WHEN with_key >= 4 THEN lone_lanes(places) END);
        RETURN;
    END LOOP;
    more := false;
END $$;
