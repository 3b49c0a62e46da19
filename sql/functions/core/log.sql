-- Writing to the log. Whoever does so holds the intake lock.
-- needs: core/states

-- The last position that was given out. A copy of the database may have the log without its sequence.
CREATE OR REPLACE FUNCTION {schema}.log_end() RETURNS bigint LANGUAGE plpgsql AS $$
BEGIN
    RETURN coalesce(greatest(pg_sequence_last_value('last_seq'), (SELECT max(seq) FROM message)), 0);
END $$;

-- What a message counts for in the log. 200 stands for the row's own columns and its index entries.
CREATE OR REPLACE FUNCTION {schema}.logged_size(payload_length integer, topic text, key text, headers jsonb) RETURNS integer
LANGUAGE sql STABLE
RETURN 200 + payload_length + octet_length(topic) + coalesce(octet_length(key), 0) + coalesce(octet_length(headers::text), 0);

-- A range must be one stretch of the log, with one priority and one tenant. So rows are put in parts,
-- which are numbered, and are logged part by part. With `by_topic`, keyless rows are also parted by topic.
CREATE OR REPLACE FUNCTION {schema}.arrange(
    INOUT places tid[], any_keys boolean, by_topic boolean, OUT parts integer[]
) LANGUAGE plpgsql AS $$
DECLARE
    changes integer[]; -- how often each row's key has changed its priority or tenant so far
BEGIN
    IF any_keys THEN
        any_keys := EXISTS (
            SELECT FROM (
                SELECT DISTINCT lane_for(key, lane) AS lane, coalesce(priority, 0), tenant_in(headers)
                FROM outbox WHERE ctid = ANY(places) AND key IS NOT NULL
            ) lines GROUP BY lane HAVING count(*) > 1);
    END IF;
    IF any_keys THEN
        changes := ARRAY(
            SELECT count(*) FILTER (WHERE differs) OVER (PARTITION BY lane ORDER BY n) FROM (
                SELECT n, its.lane, key IS NOT NULL AND line <> lag(line) OVER (PARTITION BY its.lane ORDER BY n) AS differs
                FROM unnest(places) WITH ORDINALITY picked(place, n) LEFT JOIN outbox ON outbox.ctid = place,
                    LATERAL (SELECT lane_for(key, lane) AS lane, coalesce(priority, 0) || ' ' || tenant_in(headers) AS line) its
            ) compared ORDER BY n);
    END IF;
    SELECT array_agg(places[n]), array_agg(part) INTO places, parts FROM (
        SELECT row_number() OVER (ORDER BY rank, min(n)) AS part, array_agg(n) AS ns FROM (
            SELECT n, coalesce(changes[n], 0) * 256 - coalesce(priority, 0) AS rank, tenant_in(headers) AS tenant,
                CASE WHEN by_topic AND key IS NULL THEN topic END COLLATE "C" AS topic
            FROM unnest(places) WITH ORDINALITY picked(place, n) JOIN outbox ON outbox.ctid = place
        ) described GROUP BY rank, tenant, topic ORDER BY part
    ) numbered, LATERAL (SELECT n FROM unnest(ns) n ORDER BY n) in_order;
END $$;

-- Moves locked outbox rows to the log. Each key's rows stay in the order given. The other arguments say
-- what is among the rows: `any_turns` stands for priorities or tenants.
CREATE OR REPLACE FUNCTION {schema}.append(
    places tid[], their_topics text[], with_key bigint, any_turns boolean, any_watch boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    base bigint := log_end();
    bytes bigint := coalesce(pg_sequence_last_value('log_bytes'), 0);
    moment timestamptz := clock_timestamp();
    epochs jsonb;
    -- Each topic's routes, as array literals. Where all topics have the same, no row needs to parse one.
    keyless jsonb;
    keyed jsonb;
    all_keyless integer[];
    all_keyed integer[];
    by_topic boolean;
    parts integer[];
    lone bigint[];
BEGIN
    SELECT jsonb_object_agg(topic, ids::text), jsonb_object_agg(topic, signed_ids::text),
        CASE WHEN count(*) = cardinality(their_topics) AND min(ids) = max(ids) THEN min(ids) END,
        CASE WHEN count(*) = cardinality(their_topics) AND min(ids) = max(ids) THEN min(signed_ids) END,
        (SELECT jsonb_object_agg(id, epoch) FROM route)
    INTO keyless, keyed, all_keyless, all_keyed, epochs
    FROM (
        SELECT topic, array_agg(id) AS ids, array_agg(CASE WHEN ordered THEN in_key_order(id) ELSE id END) AS signed_ids
        FROM route, LATERAL (SELECT * FROM unnest(their_topics) topic WHERE takes(topic, likes, regexes) OFFSET 0) t
        WHERE caught_up_to IS NULL -- a route that is behind reads the log instead
        GROUP BY topic
    ) audiences;

    -- Where many routes share a large intake, each would read past the others' messages.
    IF cardinality(their_topics) BETWEEN 4 AND cardinality(places) / 16 THEN
        by_topic := (SELECT count(*) >= 4 FROM jsonb_object_keys(epochs));
    END IF;
    IF by_topic OR any_turns THEN
        SELECT * INTO places, parts FROM arrange(places, any_turns AND with_key > 1, by_topic);
    END IF;
    IF with_key >= 4 THEN -- for fewer keys, the look costs more than their runs
        lone := lone_lanes(places, keyed);
    END IF;

    WITH logged AS (
        INSERT INTO message (
            seq, lane, log_bytes, taken_at, size, is_copy, routes, deliver_at, expires_at, payload_id, payload_size, {content})
        SELECT base + n, lane_for(key, lane), bytes, moment,
            logged_size(coalesce(payload_size, length_of(payload, payload_bytes)), topic, key, headers),
            only_route IS NOT NULL,
            CASE WHEN key IS NULL OR (lone IS NOT NULL AND lane_for(key, lane) IN (SELECT unnest(lone))) THEN
                CASE WHEN only_route IS NULL THEN coalesce(all_keyless, (keyless ->> topic)::integer[], '{}')
                    WHEN epochs ? only_route::text THEN ARRAY[only_route] ELSE ARRAY[no_route()] END
            WHEN only_route IS NULL THEN coalesce(all_keyed, (keyed ->> topic)::integer[], '{}')
            ELSE ARRAY[coalesce(
                (SELECT CASE WHEN ordered THEN in_key_order(r.id) ELSE r.id END FROM route r WHERE r.id = only_route), no_route())]
            END,
            CASE WHEN is_delayed(deliver_at, created_at) THEN deliver_at END, expires_at, payload_id, payload_size, {content}
        FROM unnest(places) WITH ORDINALITY picked(place, n) JOIN outbox ON outbox.ctid = place
        -- A copy's large payload was counted with its original.
        RETURNING seq, lane, routes, expires_at, size - CASE WHEN is_copy THEN coalesce(payload_size, 0) ELSE 0 END AS size
    ), owed AS (
        INSERT INTO run (route, lane, first_seq, last_seq, size, due, epoch, expires_at, watched, priority, tenant)
        SELECT route, lane, first_seq, last_seq, size,
            -- The microseconds keep the runs of one intake in the order of their first messages.
            moment - (base + cardinality(places) - first_seq) * interval '1 microsecond',
            (epochs -> route::text)::integer, expires_at, any_watch, coalesce(priority, 0), coalesce(tenant, '')
        FROM (
            SELECT abs(route) AS route, coalesce(key_lane, max(seq)) AS lane, min(seq) AS first_seq, max(seq) AS last_seq,
                count(*) AS size, min(expires_at) AS expires_at
            FROM (SELECT unnest(routes) AS route, seq, lane, expires_at FROM logged) deliveries, LATERAL (
                SELECT CASE WHEN route < 0 THEN lane END AS key_lane, CASE WHEN route > 0 THEN parts[seq - base] END AS part) kind
            GROUP BY route, key_lane, part HAVING min(route) <> no_route()
            ORDER BY 1, 2 -- whoever waits for runs locks them in this order
        ) stretches LEFT JOIN LATERAL (
            SELECT priority, tenant_in(headers) AS tenant FROM outbox
            WHERE any_turns AND ctid = places[first_seq - base] OFFSET 0
        ) head ON true
        ON CONFLICT (route, lane, epoch) DO UPDATE SET last_seq = excluded.last_seq, size = run.size + excluded.size,
            expires_at = least(run.expires_at, excluded.expires_at), watched = run.watched OR excluded.watched
        RETURNING route, epoch, priority, tenant, due, first_seq
    ), ticketed AS (
        INSERT INTO ticket (route, epoch, priority, tenant, due)
        SELECT route, epoch, priority, tenant, min(due) FROM owed
        WHERE any_turns AND first_seq > base AND needs_ticket(priority, tenant) GROUP BY 1, 2, 3, 4
    )
    SELECT bytes + coalesce(sum(size), 0) INTO bytes FROM logged;

    IF any_watch THEN
        PERFORM begin_watches(places, base);
    END IF;
    DELETE FROM outbox WHERE ctid = ANY(places);
    bytes := setval('log_bytes', bytes);
    base := setval('last_seq', base + coalesce(cardinality(places), 0));
END $$;

-- Tells watches where their rows were logged, and which routes owe them.
CREATE OR REPLACE FUNCTION {schema}.begin_watches(places tid[], base bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO watched (watch, part, id, seq, route)
    SELECT watch, coalesce(part, position), id, base + n, coalesce(abs(signed), no_route())
    FROM unnest(places) WITH ORDINALITY picked(place, n) JOIN outbox ON outbox.ctid = place
        LEFT JOIN LATERAL (SELECT unnest(routes) AS signed FROM message WHERE seq = base + n OFFSET 0) owing ON true
    WHERE (watch IS NULL) IS FALSE ON CONFLICT DO NOTHING;
END $$;

-- Logs rows that this transaction has locked or put in the outbox, ahead of those that wait there.
CREATE OR REPLACE FUNCTION {schema}.log_at_once(places tid[]) RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    batch record;
BEGIN
    PERFORM pg_advisory_xact_lock(lock_key('intake'));
    SELECT array_agg(DISTINCT topic COLLATE "C") AS topics, count(key) AS with_key,
        bool_or(may_need_ticket(priority, headers)) IS TRUE AS any_turns,
        bool_or(watch IS NOT NULL) AS any_watch
    INTO batch FROM outbox WHERE ctid = ANY(places);
    IF batch.topics IS NOT NULL THEN
        PERFORM append(places, batch.topics, batch.with_key, batch.any_turns, batch.any_watch);
    END IF;
END $$;

-- Copies each logged message for the route in the same place of the other array, in that order, and returns
-- the copies' places in the outbox.
--
-- With `at_once` a route is catching up. The caller logs the copies, they expire as their originals
-- do, and they are watched as those are. A cancelled message is left out. Otherwise it is
-- a replay, by way of the outbox.
CREATE OR REPLACE FUNCTION {schema}.copy_messages(seqs bigint[], route_ids integer[], at_once boolean) RETURNS tid[]
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    places tid[];
    payloads uuid[];
BEGIN
    PERFORM hold_payloads(seqs);
    PERFORM cancel_unrouted(seq) FROM (
        SELECT DISTINCT seq FROM cancellation WHERE at_once AND route = no_route() AND seq = ANY(seqs)) cancelled;
    WITH adopted AS (
        -- The row stays, for a route that is further behind to find.
        UPDATE watched SET ending = 'delivered' WHERE at_once AND seq = ANY(seqs) AND route = no_route() AND ending IS NULL
    ), copied AS (
        INSERT INTO outbox (only_route, lane, expires_at, watch, part, payload_id, payload_size, {content})
        SELECT route_id, lane, CASE WHEN at_once THEN expires_at END,
            watch, part, payload_id, payload_size, {content}
        FROM unnest(seqs, route_ids) WITH ORDINALITY pair(seq, route_id, n),
            LATERAL (SELECT * FROM message WHERE seq = pair.seq OFFSET 0) m
            LEFT JOIN LATERAL (SELECT watch, part FROM watched WHERE at_once AND seq = pair.seq LIMIT 1) w ON true
        WHERE NOT (at_once AND (pair.seq IN (SELECT seq FROM cancellation)
            OR EXISTS (SELECT FROM dropped d WHERE d.id = m.id AND d.seq = pair.seq AND how = 'cancelled')))
        ORDER BY n RETURNING ctid, payload_id
    )
    SELECT array_agg(ctid), array_agg(payload_id) FILTER (WHERE payload_id IS NOT NULL) INTO places, payloads FROM copied;
    PERFORM share_payloads(payloads);
    RETURN places;
END $$;
