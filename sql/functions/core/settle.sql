-- Settling records what a worker has done with the runs that it holds.

-- The arrays describe one run each. Its messages up to `through`, `done` of them, have left it; the
-- worker keeps `kept` more, or hands the run back. `outcomes` is a JSON array of the messages that
-- were not simply acknowledged.
--
-- A run that does not carry the token named for it is left alone, and a kept run gets `new_token`, so a
-- repeated or stale settle does nothing. Returns whether more may now be claimed.
CREATE OR REPLACE FUNCTION {schema}.settle(
    me text, new_token bigint, route_ids integer[], lanes bigint[], tokens bigint[],
    throughs bigint[], dones integer[], kepts integer[], outcomes json
) RETURNS boolean LANGUAGE plpgsql {pinned} AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    tick CONSTANT interval := '1 microsecond'; -- keeps runs that are due together in order
    -- Epochs only rise, so these stay true as lower bounds.
    epochs jsonb := (SELECT jsonb_object_agg(id, epoch) FROM route);
    mine record;
    finished tid[];
BEGIN
    SELECT array_agg(place) FILTER (WHERE through >= last_seq) AS finished,
        array_agg(place) FILTER (WHERE through < last_seq) AS unfinished,
        array_agg(nth) FILTER (WHERE through < last_seq) AS unfinished_nths,
        array_agg(route) AS routes, array_agg(lane) AS lanes, array_agg(first_seq) AS firsts, array_agg(through) AS throughs,
        array_agg(route) FILTER (WHERE counted) AS counted_routes, array_agg(tenant) FILTER (WHERE counted) AS counted_tenants,
        bool_or(watched) AS any_watched,
        jsonb_object_agg(nth, jsonb_build_object('epoch', epoch, 'priority', priority, 'tenant', tenant,
            'expires_at', expires_at, 'watched', watched, 'counted', counted)) FILTER (WHERE outcomes IS NOT NULL) AS parents
    INTO mine FROM (
        SELECT * FROM unnest(route_ids, lanes, tokens, throughs) WITH ORDINALITY s(route, lane, token, through, nth)
        ORDER BY route, lane -- whoever waits for runs locks them in this order
    ) s, LATERAL (
        SELECT ctid AS place, first_seq, last_seq, epoch, priority, tenant, expires_at, watched, counted FROM run
        WHERE route = s.route AND lane = s.lane AND epoch >= (epochs -> s.route::text)::integer
            AND worker = me AND token = s.token FOR UPDATE
    ) owned;
    IF mine.routes IS NULL THEN
        RETURN outcomes IS NOT NULL;
    END IF;
    finished := mine.finished;

    -- A later statement, to see the messages of any intake that the locks waited for.
    IF mine.unfinished IS NOT NULL THEN
        WITH moved AS (
            UPDATE run SET
                (first_seq, priority, tenant) = (
                    -- A run changes lines only once it is handed back.
                    SELECT coalesce(head.seq, last_seq + 1), CASE WHEN kepts[nth] = 0 THEN head.priority ELSE run.priority END,
                        CASE WHEN kepts[nth] = 0 THEN head.tenant ELSE run.tenant END
                    FROM next_head(route, lane, greatest(throughs[nth] + 1, first_seq), last_seq, run.tenant) head),
                size = greatest(size - dones[nth], 1),
                claimed = kepts[nth],
                counted = counted AND kepts[nth] > 0,
                worker = CASE WHEN kepts[nth] > 0 THEN me END,
                token = CASE WHEN kepts[nth] > 0 THEN new_token END,
                -- A key that has had its turn goes to the back of the line. Until then no index changes.
                due = CASE WHEN is_key(lane) AND dones[nth] > 0 AND kepts[nth] = 0
                    THEN moment - (cardinality(lanes) - nth) * tick ELSE due END,
                attempts = CASE WHEN dones[nth] = 0 THEN attempts ELSE 0 END,
                crashes = CASE WHEN dones[nth] = 0 THEN crashes ELSE 0 END,
                suspicion = CASE WHEN dones[nth] = 0 THEN suspicion ELSE 0 END,
                error = CASE WHEN dones[nth] = 0 THEN error END
            FROM unnest(mine.unfinished, mine.unfinished_nths) s(place, nth) WHERE run.ctid = place
            RETURNING run.ctid AS place, first_seq > last_seq AS is_empty
        )
        SELECT finished || array_agg(place) INTO finished FROM moved WHERE is_empty;
    END IF;
    DELETE FROM run WHERE ctid = ANY(finished);

    PERFORM record_deliveries(mine.routes, mine.lanes, mine.firsts, mine.throughs,
        CASE WHEN outcomes IS NOT NULL THEN seqs_by_route(outcomes, route_ids) END, mine.any_watched);
    IF outcomes IS NOT NULL THEN
        PERFORM settle_outcomes(me, new_token, route_ids, lanes, mine.parents, outcomes);
    END IF;
    IF mine.counted_routes IS NOT NULL THEN
        PERFORM wake_tenants(mine.counted_routes, mine.counted_tenants);
    END IF;
    RETURN mine.unfinished IS NOT NULL OR mine.counted_routes IS NOT NULL OR outcomes IS NOT NULL;
END $$;

-- The outcomes' seqs, as an array literal for each route id.
CREATE OR REPLACE FUNCTION {schema}.seqs_by_route(outcomes json, route_ids integer[]) RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    RETURN (
        SELECT jsonb_object_agg(route, seqs::text) FROM (
            SELECT route_ids[nth] AS route, array_agg(seq) AS seqs
            FROM json_to_recordset(outcomes) AS (nth integer, seq bigint) GROUP BY 1) by_route);
END $$;

-- A message from a range becomes a run of its own, and one from a key is that run's new first message. `parents`
-- describes, by `nth`, the runs that the worker still owned. Runs under the settings of `settle`.
CREATE OR REPLACE FUNCTION {schema}.settle_outcomes(
    me text, new_token bigint, route_ids integer[], lanes bigint[], parents jsonb, outcomes json
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    failed json;
    fingerprints jsonb;
    dying {schema}.run[];
BEGIN
    WITH told AS (
        SELECT o.*, parent.*, given, row_number() OVER (ORDER BY seq DESC) AS later,
            route_ids[nth] AS route, CASE WHEN is_key(lanes[nth]) THEN lanes[nth] ELSE seq END AS lane
        FROM json_array_elements(outcomes) given, json_to_record(given) o(
                nth integer, seq bigint, running boolean, dead boolean, delay float8, ended text,
                attempts integer, crashes smallint, suspicion smallint, error text, fingerprint text),
            jsonb_to_record(parents -> nth::text) parent(
                epoch integer, priority smallint, tenant text, expires_at timestamptz, watched boolean, counted boolean)
        WHERE parent.epoch IS NOT NULL
    ), stored AS (
        INSERT INTO run (route, lane, first_seq, last_seq, size, due, worker, token, claimed, counted, width, {inherited})
        SELECT route, lane, seq, seq, 1,
            -- One that was cancelled meanwhile does not die: the next claim drops it.
            CASE WHEN dead AND NOT EXISTS (SELECT FROM cancellation c WHERE c.route = told.route AND c.seq = told.seq OFFSET 0)
                THEN held() ELSE moment + make_interval(secs => delay) - later * interval '1 microsecond' END,
            CASE WHEN running THEN me END, CASE WHEN running THEN new_token END, running::integer,
            running AND counted, 1, {inherited}
        FROM told
        ON CONFLICT (route, lane, epoch) DO UPDATE SET due = excluded.due, attempts = excluded.attempts,
            crashes = excluded.crashes, suspicion = excluded.suspicion, error = coalesce(excluded.error, run.error)
        RETURNING run AS whole, *
    ), ticketed AS (
        INSERT INTO ticket (route, epoch, priority, tenant, due)
        SELECT route, epoch, priority, tenant, greatest(min(due), moment) FROM stored
        WHERE is_range(lane) AND worker IS NULL AND due < held() AND needs_ticket(priority, tenant) GROUP BY 1, 2, 3, 4
    ), cancelled AS (
        -- The next claim drops these, and any that the worker found expired.
        INSERT INTO cancellation (route, seq) SELECT route, seq FROM told WHERE ended = 'cancelled'
    )
    SELECT json_agg(given) FILTER (WHERE error IS NOT NULL AND ended IS NULL),
        jsonb_object_agg(route || ' ' || seq, fingerprint) FILTER (WHERE dead),
        ARRAY(SELECT whole FROM stored WHERE due = held())
    INTO failed, fingerprints, dying FROM told;

    IF failed IS NOT NULL THEN
        PERFORM record_attempts_of(me, (SELECT host FROM heartbeat WHERE worker = me), failed, route_ids);
    END IF;
    PERFORM bury(owed, fingerprints ->> (owed.route || ' ' || owed.first_seq)) FROM unnest(dying) owed;
END $$;
