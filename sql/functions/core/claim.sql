-- A claim marks due runs with a worker and a token. No transaction stays open during delivery.
-- The functions here that have no settings run under those of `claim`.

-- A cursor for `take_runs` over the due runs of some lines (see turns.sql), line by line. Each line may give
-- `share` messages, within its `slots` and `starts`. A cursor locks one run at a time, and so few that the
-- claim then leaves to others.
CREATE OR REPLACE FUNCTION {schema}.open_lines(
    its {schema}.route, level integer, tenants text[], share integer, slots bigint[], starts bigint[], depth integer
) RETURNS refcursor LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    candidates refcursor;
BEGIN
    OPEN candidates FOR SELECT due_runs.*, n AS line, least(share, starts[n]) AS messages, slots[n] AS slots
    FROM unnest(tenants) WITH ORDINALITY lines(name, n), LATERAL (
        SELECT run.ctid AS place, lane, size, expires_at IS NOT NULL AS may_expire, lone_range
        FROM run, lone_ahead(its.id, its.epoch, lane, first_seq)
        WHERE route = its.id AND epoch = its.epoch AND priority = level AND tenant = name COLLATE "C"
            AND NOT is_suspect(suspicion) AND due <= moment AND worker IS NULL AND lone_range IS DISTINCT FROM 0
        ORDER BY due
        -- As many runs as would fill the line's share, were they all like its first.
        LIMIT CASE WHEN cardinality(tenants) > 1 OR least(starts[n], slots[n]) IS NOT NULL THEN greatest(least(starts[n], slots[n], (
            SELECT (share - 1) / CASE WHEN is_key(lane) THEN least(size, depth) ELSE size END + 1
            FROM line(its.id, its.epoch, level, name COLLATE "C") LIMIT 1)), 0) END
        FOR UPDATE OF run SKIP LOCKED
    ) due_runs;
    RETURN candidates;
END $$;

-- A cursor for `take_runs` over a route's suspects of one degree, or else over the run in one lane.
CREATE OR REPLACE FUNCTION {schema}.open_particular(its {schema}.route, suspected integer, only_lane bigint)
RETURNS refcursor LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    candidates refcursor;
BEGIN
    OPEN candidates FOR SELECT run.ctid AS place, lane, size, expires_at IS NOT NULL AS may_expire,
        lone_range, 1::bigint AS line, NULL::bigint AS messages, NULL::bigint AS slots
    FROM (
        (SELECT lane AS its_lane FROM run WHERE route = its.id AND is_suspect(suspicion) AND suspicion = suspected
            AND due <= moment AND worker IS NULL ORDER BY due)
        UNION ALL
        SELECT only_lane WHERE suspected IS NULL
    ) lanes, LATERAL (
        SELECT ctid, * FROM run WHERE route = its.id AND lane = its_lane AND epoch = its.epoch AND worker IS NULL
            AND (due <= moment AND is_suspect(suspicion) = (suspected IS NOT NULL)) IS TRUE FOR UPDATE SKIP LOCKED
    ) run, lone_ahead(its.id, its.epoch, lane, first_seq) WHERE lone_range IS DISTINCT FROM 0;
    RETURN candidates;
END $$;

-- Claims up to `wanted` messages from a cursor's runs: at most `depth` for each that may be in flight, and at
-- most `room` in flight. With `may_deepen`, keys give more if there are too few of them. It returns how many
-- `messages` and `slots` that took, and the line where it stopped, or NULL if it came to the end.
CREATE OR REPLACE FUNCTION {schema}.take_runs(
    me text, new_token bigint, its {schema}.route, candidates refcursor, wanted integer, room bigint, depth integer,
    may_deepen boolean, any_cancelled boolean,
    OUT claims {schema}.run[], OUT messages integer, OUT slots integer, OUT last_line bigint
) LANGUAGE plpgsql AS $$
DECLARE
    next record;
    place tid;
    amount bigint;
    its_width bigint; -- NULL where nothing limits what is in flight
    line_messages bigint; -- what the line may still give
    line_slots bigint;
    places tid[];
    widths integer[];
    put_behind integer := 0;
    longer_keys integer := 0;
BEGIN
    messages := 0;
    slots := 0;
    WHILE messages < wanted AND (slots < room) IS NOT FALSE AND put_behind < 2000 LOOP
        FETCH candidates INTO next;
        IF NOT FOUND THEN
            last_line := NULL;
            EXIT;
        ELSIF next.line IS DISTINCT FROM last_line THEN
            last_line := next.line;
            line_messages := next.messages;
            line_slots := next.slots;
        END IF;
        its_width := least(room - slots, line_slots);
        CONTINUE WHEN line_messages <= 0 OR its_width <= 0;
        place := next.place;
        amount := CASE WHEN is_key(next.lane) THEN depth ELSE least(wanted - messages, line_messages, its_width * depth) END;

        IF next.lone_range IS NOT NULL THEN
            put_behind := put_behind + 1;
            place := fall_in_behind(its, next.lane, next.lone_range);
            CONTINUE WHEN place IS NULL;
            next.may_expire := true; -- its new first message has yet to be looked at
        END IF;
        IF next.may_expire OR any_cancelled THEN
            SELECT * INTO place, next.size FROM weed_for_claim(place, amount);
            CONTINUE WHEN place IS NULL;
            may_deepen := false;
        END IF;

        IF next.size <= amount THEN
            amount := next.size;
        ELSIF is_key(next.lane) THEN
            longer_keys := longer_keys + 1;
        ELSE
            place := cut(place, amount);
        END IF;
        places := places || place;
        messages := messages + amount;
        line_messages := line_messages - amount;
        IF its_width IS NOT NULL THEN
            its_width := CASE WHEN is_key(next.lane) THEN 1 ELSE least(its_width, amount) END;
            widths[cardinality(places)] := its_width;
            slots := slots + its_width;
            line_slots := line_slots - its_width;
        END IF;
    END LOOP;
    CLOSE candidates;
    IF places IS NULL THEN
        RETURN;
    END IF;

    IF may_deepen AND messages < wanted AND longer_keys > 0 THEN
        depth := depth + (wanted - messages) / longer_keys;
    END IF;
    WITH mine AS (
        UPDATE run SET worker = me, token = new_token, counted = widths[n] IS NOT NULL, width = widths[n],
            claimed = CASE WHEN is_key(lane) THEN least(size, depth) ELSE size END
        FROM unnest(places) WITH ORDINALITY chosen(its_place, n) WHERE run.ctid = its_place RETURNING run
    )
    SELECT array_agg(run) INTO claims FROM mine;
END $$;

-- Claims up to `wanted` messages of a route, spread over `slots` keys where there are that many. A spare
-- worker names the suspicion of the runs that it wants, and a probe the one lane that it wants.
CREATE OR REPLACE FUNCTION {schema}.claim_route(
    me text, new_token bigint, its {schema}.route, wanted integer, slots integer, suspected integer, only_lane bigint
) RETURNS {schema}.run[] LANGUAGE plpgsql AS $$
DECLARE
    depth integer := greatest(wanted / slots, 1);
    is_limited boolean := its.rate_limit IS NOT NULL OR its.max_in_flight IS NOT NULL;
    room bigint;
    limits_tenants boolean;
    has_turns boolean;
    any_cancelled boolean;
    candidates refcursor;
    got record;
    claims {schema}.run[];
BEGIN
    SELECT its.definition ->> 'tenant_max_in_flight' IS NOT NULL
            OR (SELECT tenant FROM tenant_limit WHERE route = its.id ORDER BY tenant LIMIT 1) IS NOT NULL,
        (SELECT due FROM ticket WHERE route = its.id AND epoch = its.epoch AND due < held() ORDER BY priority, due LIMIT 1) IS NOT NULL,
        (SELECT seq FROM cancellation WHERE route = its.id ORDER BY seq LIMIT 1) IS NOT NULL
    INTO limits_tenants, has_turns, any_cancelled;
    has_turns := suspected IS NULL AND (limits_tenants OR has_turns AND only_lane IS NULL);
    IF (has_turns OR is_limited) AND NOT await_claims(its.id) THEN
        RETURN NULL;
    END IF;
    IF is_limited THEN
        SELECT least(wanted, allowed.starts), CASE WHEN allowed.room IS NOT NULL THEN least(slots, allowed.room) END
        INTO wanted, room FROM allowed(its);
        IF wanted <= 0 OR room <= 0 THEN
            RETURN NULL;
        ELSIF its.rate_limit IS NOT NULL THEN
            depth := greatest(wanted / slots, 1);
        END IF;
    END IF;

    IF has_turns THEN
        claims := take_turns(me, new_token, its, wanted, room, depth, limits_tenants, any_cancelled);
    ELSE
        candidates := CASE WHEN suspected IS NULL AND only_lane IS NULL
            THEN open_lines(its, 0, '{""}', NULL, NULL, NULL, depth) ELSE open_particular(its, suspected, only_lane) END;
        got := take_runs(me, new_token, its, candidates, wanted, coalesce(room, CASE WHEN limits_tenants THEN slots END),
            depth, suspected IS NULL, any_cancelled);
        claims := got.claims;
    END IF;
    IF its.rate_limit IS NOT NULL AND claims <> '{}' THEN
        PERFORM spend(its, claims);
    END IF;
    RETURN claims;
END $$;

-- NULL when the worker has been evicted or has reconnected since it sent this.
CREATE OR REPLACE FUNCTION {schema}.claim(
    me text, my_session bigint, new_token bigint, route_ids integer[], wants integer[], slots integer[], suspected integer,
    only_lanes bigint[] DEFAULT NULL
) RETURNS {schema}.run[] LANGUAGE plpgsql {pinned} SET enable_sort = off SET lock_timeout = '700ms' AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    IF current_setting('transaction_read_only')::boolean THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'the database is read-only';
    END IF;
    -- A REINDEX that came between reading one of these and writing to it would deadlock.
    LOCK run, ticket, cancellation, allowance, tenant_allowance IN ROW EXCLUSIVE MODE;
    -- Eviction and reconnection take this lock too, so neither can miss a claim that commits late.
    IF NOT pg_try_advisory_xact_lock(hashtextextended(me, 0)) THEN
        RETURN NULL;
    END IF;
    IF NOT EXISTS (SELECT FROM heartbeat WHERE worker = me AND session = my_session) THEN
        RETURN NULL;
    END IF;
    RETURN ARRAY(
        SELECT unnest(claims) FROM (SELECT claims FROM (
            SELECT n, claim_route(me, new_token, its, wants[n], slots[n], suspected, only_lanes[n]) AS claims
            FROM (
                SELECT * FROM unnest(route_ids) WITH ORDINALITY asked(route_id, n)
                ORDER BY route_id -- claims wait for each other in this order
            ) asked, LATERAL (
                SELECT route AS its FROM route WHERE id = route_id AND NOT paused AND (slowed_until > moment) IS NOT TRUE
                    -- Of several routes most may have nothing due, which one look shows sooner than a claim.
                    AND (cardinality(route_ids) = 1 OR (SELECT * FROM next_due(id, epoch)) <= moment) OFFSET 0
            ) open OFFSET 0 -- or the sort would come before the claims
        ) by_id ORDER BY n) as_asked);
END $$;
