-- A claim stamps due runs with a worker and a token. No transaction stays open during delivery.

-- How many of `wanted` messages a route's limits let start now. Keeps other claims out until the commit.
CREATE OR REPLACE FUNCTION {schema}.allowed(its {schema}.route, wanted integer) RETURNS integer
LANGUAGE plpgsql {pinned} AS $$
BEGIN
    IF NOT pg_try_advisory_xact_lock('route'::regclass::oid::integer, its.id) THEN
        RETURN 0;
    END IF;
    RETURN least(
        wanted,
        its.max_in_flight - (
            SELECT coalesce(sum(claimed), 0) FROM route r, LATERAL (
                SELECT claimed FROM run WHERE route = r.id AND epoch = r.epoch AND counted OFFSET 0
            ) claims WHERE r.id = its.id),
        floor(date_part('epoch', clock_timestamp() - unspent_since(its)) * its.rate_limit));
END $$;

-- Unused allowance is kept for one message and a twentieth of a second, so a quiet spell allows no burst.
CREATE OR REPLACE FUNCTION {schema}.unspent_since(its {schema}.route) RETURNS timestamptz
LANGUAGE plpgsql {pinned} AS $$
BEGIN
    RETURN greatest(
        (SELECT least(spent_until, clock_timestamp()) FROM allowance WHERE route = its.id),
        clock_timestamp() - make_interval(secs => 1 / its.rate_limit + 0.05));
END $$;

-- Claims up to `wanted` messages of a route, spread over `slots` keys where there are that many.
-- A spare worker names the `suspicion` of the runs that it wants; for other workers it is NULL.
-- Runs under the settings of `claim`.
CREATE OR REPLACE FUNCTION {schema}.claim_route(
    me text, stamp bigint, its {schema}.route, wanted integer, slots integer, suspected integer
) RETURNS SETOF {schema}.run LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    candidates refcursor;
    place tid;
    its_lane bigint;
    its_size bigint;
    lone_range bigint; -- NULL if the key has no lone message, and 0 if that is on its way with others
    put_behind integer := 0;
    places tid[];
    depth integer := greatest(wanted / slots, 1);
    longer_keys integer := 0;
    head {schema}.run;
    limited boolean := its.rate_limit IS NOT NULL OR its.max_in_flight IS NOT NULL;
    granted integer;
BEGIN
    IF limited THEN
        granted := allowed(its, wanted);
        wanted := granted;
        depth := 1;
    END IF;
    -- A cursor locks one run at a time, and so none that this claim leaves to others.
    IF suspected IS NULL THEN
        OPEN candidates FOR SELECT ctid, lane, size, CASE WHEN lane < 0 THEN (
            SELECT CASE WHEN is_set_aside THEN range_lane ELSE 0 END
            FROM range_starts(its.id, its.epoch),
                lone_before(its.id, its.epoch, run.lane, run.first_seq, ranges_from, spans_from)) END
        FROM run WHERE route = its.id AND epoch = its.epoch AND suspicion < 2 AND due <= moment AND worker IS NULL
        ORDER BY due FOR UPDATE SKIP LOCKED;
    ELSE
        OPEN candidates FOR SELECT ctid, lane, size, NULL FROM run
        WHERE route = its.id AND suspicion >= 2 AND suspicion = suspected AND due <= moment AND worker IS NULL
        ORDER BY due FOR UPDATE SKIP LOCKED;
    END IF;

    WHILE wanted > 0 AND put_behind < 2000 LOOP
        FETCH candidates INTO place, its_lane, its_size, lone_range;
        EXIT WHEN NOT FOUND;
        IF lone_range IS NOT NULL THEN
            CONTINUE WHEN lone_range = 0;
            put_behind := put_behind + 1;
            its_size := its_size + 1;
            place := fall_in_behind(its, its_lane, lone_range);
            CONTINUE WHEN place IS NULL;
        END IF;
        IF its_size > 1 THEN
            IF its_lane < 0 AND its_size > depth THEN
                its_size := depth;
                longer_keys := longer_keys + 1;
            ELSIF its_lane >= 0 AND its_size > wanted THEN
                head := cut((SELECT run FROM run WHERE ctid = place), wanted);
                place := (SELECT ctid FROM run WHERE route = its.id AND lane = head.lane AND epoch = head.epoch);
                its_size := wanted;
            END IF;
        END IF;
        places := places || place;
        wanted := wanted - its_size;
    END LOOP;
    CLOSE candidates;
    IF places IS NULL THEN
        RETURN;
    END IF;

    IF its.rate_limit IS NOT NULL THEN
        INSERT INTO allowance
        VALUES (its.id, unspent_since(its) + make_interval(secs => (granted - wanted) / its.rate_limit))
        ON CONFLICT (route) DO UPDATE SET spent_until = excluded.spent_until;
    END IF;
    IF wanted > 0 AND longer_keys > 0 AND suspected IS NULL AND NOT limited THEN
        depth := depth + wanted / longer_keys;
    END IF;
    RETURN QUERY
    WITH stamped AS (
        UPDATE run SET worker = me, token = stamp, counted = limited,
            claimed = CASE WHEN lane < 0 THEN least(size, depth) ELSE size END
        WHERE ctid = ANY(places) RETURNING *
    )
    SELECT * FROM stamped ORDER BY due;
END $$;

-- NULL when the worker has been evicted or has reconnected since it sent this.
CREATE OR REPLACE FUNCTION {schema}.claim(
    me text, my_session bigint, stamp bigint, route_ids integer[], wants integer[], slots integer[], suspected integer
) RETURNS {schema}.run[] LANGUAGE plpgsql {pinned} SET enable_sort = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    IF current_setting('transaction_read_only')::boolean THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'the database is read-only';
    END IF;
    -- Eviction and reconnection take this lock too, so neither can miss a claim that commits late.
    IF NOT pg_try_advisory_xact_lock(hashtextextended(me, 0)) THEN
        RETURN NULL;
    END IF;
    IF NOT EXISTS (SELECT FROM heartbeat WHERE worker = me AND session = my_session) THEN
        RETURN NULL;
    END IF;
    RETURN ARRAY(
        SELECT got FROM unnest(route_ids, wants, slots) asked(route_id, wanted, its_slots),
            LATERAL (
                SELECT route AS its FROM route WHERE id = asked.route_id AND NOT paused
                    -- Of several routes most may have nothing due, which one look shows sooner than a claim.
                    AND (cardinality(route_ids) = 1 OR (SELECT * FROM next_due(id, epoch)) <= moment) OFFSET 0
            ) open, claim_route(me, stamp, its, wanted, its_slots, suspected) got);
END $$;

-- The claimed runs and their messages, column by column. Messages past the byte budget are left unread.
CREATE OR REPLACE FUNCTION {schema}.read(claims {schema}.run[], byte_budget bigint) RETURNS record
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    got record;
BEGIN
    SELECT runs.*, messages.* INTO got
    FROM (
        SELECT array_agg(route), array_agg(lane), array_agg(attempts), array_agg(crashes), array_agg(suspicion)
        FROM unnest(claims)
    ) runs, (
        SELECT array_agg(nth), array_agg(seq), array_agg(topic), array_agg(key), array_agg(headers::text),
            array_agg(payload), array_agg(payload_bytes), array_agg(id::text),
            array_agg(date_part('epoch', created_at))
        FROM (
            SELECT c.ordinality::integer AS nth, m.*, sum(m.size) OVER (ROWS UNBOUNDED PRECEDING) - m.size AS bytes_before
            FROM unnest(claims) WITH ORDINALITY c,
                LATERAL (SELECT * FROM messages_of(c.route, c.lane, c.first_seq, c.last_seq) LIMIT c.claimed) m
        ) sized WHERE bytes_before < byte_budget
    ) messages;
    RETURN got;
END $$;

-- Intake, claim and read in one round trip. It commits before it replies: a frozen worker that
-- leaves a large reply unread then holds no lock.
CREATE OR REPLACE PROCEDURE {schema}.exchange(
    me text, my_session bigint, stamp bigint, intake_size integer, dedupe_seconds float8, patient boolean,
    route_ids integer[], wants integer[], slots integer[], suspected integer, byte_budget bigint,
    OUT joined boolean, OUT taken integer, OUT more boolean, OUT batch record
) LANGUAGE plpgsql AS $$
DECLARE
    intake record;
    claims {schema}.run[];
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        COMMIT;
        SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
    END IF;
    IF intake_size > 0 THEN
        intake := {schema}.intake(intake_size, dedupe_seconds, patient);
        taken := intake.taken;
        more := intake.more;
        -- A few messages share the claim's commit, for latency. More are released to other workers first.
        IF taken > 16 THEN
            COMMIT AND CHAIN;
        END IF;
    END IF;
    claims := {schema}.claim(me, my_session, stamp, route_ids, wants, slots, suspected);
    joined := claims IS NOT NULL;
    IF cardinality(claims) > 0 THEN
        COMMIT;
        batch := {schema}.read(claims, byte_budget);
    END IF;
END $$;
