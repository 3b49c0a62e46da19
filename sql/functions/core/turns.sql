-- Priorities, and turns between tenants.
--
-- The runs of one route, priority and tenant form a *line*. Whoever makes a run claimable adds a *ticket* for
-- its line. A claim serves the lines with the oldest tickets of the highest priority. For each it then swaps
-- all the tickets for one at the back, dated when the line can next be served. So a line that is empty, backing
-- off or at its limit costs a claim nothing, however long it is. A spare ticket is harmless, and a ticket is
-- seen together with its run, so none is missed.
--
-- The line with no tenant and priority 0 needs no tickets while it is the only one.
-- needs: core/states

-- A line's unclaimed runs, in the order they come due. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.line(route integer, epoch integer, priority integer, tenant text)
RETURNS SETOF {schema}.run LANGUAGE sql STABLE AS $$
    SELECT * FROM {schema}.run r
    WHERE r.route = $1 AND r.epoch = $2 AND r.priority = $3 AND r.tenant = $4 AND NOT {schema}.is_suspect(r.suspicion)
        AND r.due < {schema}.held() AND r.worker IS NULL
    ORDER BY r.due
$$;

-- The oldest ticket of each priority, lowest priority first. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.first_tickets(route integer, epoch integer)
RETURNS TABLE (priority smallint, tenant text, due timestamptz) LANGUAGE sql STABLE AS $$
    WITH RECURSIVE firsts AS (
        SELECT (-32768)::smallint AS priority, NULL::text COLLATE "C" AS tenant, NULL::timestamptz AS due
        UNION ALL
        SELECT next.* FROM firsts, LATERAL (
            SELECT t.priority, t.tenant, t.due FROM {schema}.ticket t
            WHERE t.route = $1 AND t.epoch = $2 AND t.priority > firsts.priority AND t.due < {schema}.held()
            ORDER BY t.priority, t.due LIMIT 1) next
    )
    SELECT * FROM firsts WHERE due IS NOT NULL
$$;

-- When an ordinary worker can next claim from a route; no row if nothing is in sight.
CREATE OR REPLACE FUNCTION {schema}.next_due(route integer, epoch integer) RETURNS SETOF timestamptz
LANGUAGE sql STABLE AS $$
    SELECT min(due) FROM (
        (SELECT due FROM {schema}.line($1, $2, 0, '') LIMIT 1) UNION ALL SELECT due FROM {schema}.first_tickets($1, $2)
    ) firsts HAVING count(*) > 0
$$;

CREATE OR REPLACE FUNCTION {schema}.ticket_run() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NEW.due = {schema}.held() OR {schema}.is_suspect(NEW.suspicion) THEN
        RETURN NULL;
    END IF;
    INSERT INTO {schema}.ticket (route, epoch, priority, tenant, due)
    VALUES (NEW.route, NEW.epoch, NEW.priority, NEW.tenant, greatest(NEW.due, clock_timestamp()));
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER ticket_run AFTER UPDATE OF worker, due, priority, tenant, suspicion ON {schema}.run
    FOR EACH ROW WHEN (NEW.worker IS NULL AND (NEW.priority <> 0 OR NEW.tenant <> ''))
    EXECUTE FUNCTION {schema}.ticket_run();

-- Gives an early turn to tenants whose limits may have made them wait. The arrays are parallel.
CREATE OR REPLACE FUNCTION {schema}.wake_tenants(route_ids integer[], tenants text[]) RETURNS void
LANGUAGE plpgsql {pinned} AS $$
BEGIN
    INSERT INTO ticket (route, epoch, priority, tenant, due)
    SELECT lines.*, clock_timestamp()
    FROM (SELECT DISTINCT * FROM unnest(route_ids, tenants)) woken(route_id, name), route r, LATERAL (
        SELECT DISTINCT route, epoch, priority, tenant FROM ticket
        WHERE route = r.id AND epoch = r.epoch AND tenant = woken.name COLLATE "C"
    ) lines WHERE r.id = route_id;
END $$;

CREATE OR REPLACE FUNCTION {schema}.follow_tenant_limit() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM {schema}.wake_tenants(ARRAY[OLD.route], ARRAY[OLD.tenant]);
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER follow_tenant_limit AFTER UPDATE OR DELETE ON {schema}.tenant_limit
    FOR EACH ROW EXECUTE FUNCTION {schema}.follow_tenant_limit();

-- What a tenant's limits allow at a moment: how many more may be in flight, and how many may start. Each is
-- NULL for no limit. Unused rate is kept for one message and a twentieth of a second. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.tenant_room(
    route integer, epoch integer, tenant text, usual_most integer, moment timestamptz
) RETURNS TABLE (slots bigint, starts bigint, rate_limit float8, unspent_since timestamptz, held_until timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN own.held_until > $5 THEN 0 WHEN coalesce(own.max_in_flight, $4) IS NOT NULL THEN
            coalesce(own.max_in_flight, $4) - (
                SELECT coalesce(sum(r.width), 0)
                FROM {schema}.run r WHERE r.route = $1 AND r.epoch = $2 AND r.tenant = $3 AND r.counted) END,
        floor(date_part('epoch', $5 - own.since) * own.rate_limit)::bigint, own.rate_limit, own.since, own.held_until
    FROM (SELECT) always LEFT JOIN (
        SELECT l.*, CASE WHEN l.rate_limit IS NOT NULL THEN greatest(
            (SELECT least(a.spent_until, $5) FROM {schema}.tenant_allowance a WHERE a.route = $1 AND a.tenant = $3),
            $5 - make_interval(secs => 1 / l.rate_limit + 0.05)) END AS since
        FROM {schema}.tenant_limit l WHERE l.route = $1 AND l.tenant = $3 OFFSET 0
    ) own ON true OFFSET 0
$$;

-- Swaps the tickets of lines that have had their turn, and charges `claims` to their tenants' rates.
CREATE OR REPLACE FUNCTION {schema}.end_turns(
    its {schema}.route, level integer, tenants text[], claims {schema}.run[], is_limited boolean, any_rate boolean
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    usual_most integer := its.definition ->> 'tenant_max_in_flight';
BEGIN
    IF any_rate THEN
        INSERT INTO tenant_allowance
        SELECT its.id, tenant, unspent_since + make_interval(secs => started / rate_limit)
        FROM (SELECT tenant, sum(claimed) AS started FROM unnest(claims) GROUP BY tenant) spent,
            tenant_room(its.id, its.epoch, tenant, NULL, moment)
        WHERE rate_limit IS NOT NULL
        ON CONFLICT (route, tenant) DO UPDATE SET spent_until = excluded.spent_until;
    END IF;
    -- One snapshot, so each ticket that goes is seen with its run.
    WITH used AS (
        DELETE FROM ticket WHERE ctid = ANY(ARRAY(
            SELECT place FROM unnest(tenants) served(name), LATERAL (
                SELECT ctid AS place FROM ticket
                WHERE route = its.id AND epoch = its.epoch AND tenant = name COLLATE "C" AND priority = level OFFSET 0) t))
    )
    INSERT INTO ticket (route, epoch, priority, tenant, due)
    SELECT its.id, its.epoch, level, name, turn FROM unnest(tenants) WITH ORDINALITY served(name, n),
        LATERAL (SELECT due FROM line(its.id, its.epoch, level, name COLLATE "C") LIMIT 1) head,
        LATERAL (
            SELECT greatest(head.due, moment + n * interval '1 microsecond', CASE WHEN is_limited THEN (
                -- A settle, or a change of the limits, wakes the tenant sooner. These looks are in case one is missed.
                SELECT greatest(
                    CASE WHEN held_until > moment THEN least(held_until, moment + '15 s') WHEN slots <= 0 THEN moment + '1 s' END,
                    unspent_since + make_interval(secs => 1 / rate_limit))
                FROM tenant_room(its.id, its.epoch, name COLLATE "C", usual_most, moment)) END) AS turn
            OFFSET 0
        ) next
    -- Nothing would bring a later ticket of the plain line forward.
    WHERE needs_ticket(level, name) OR turn <= moment + n * interval '1 microsecond';
END $$;

-- Claims up to `wanted` messages from a route's lines, with at most `room` of them in flight at once.
-- Runs under the settings of `claim`.
CREATE OR REPLACE FUNCTION {schema}.take_turns(
    me text, new_token bigint, its {schema}.route, wanted integer, room bigint, depth integer,
    is_limited boolean, any_cancelled boolean
) RETURNS {schema}.run[] LANGUAGE plpgsql AS $$
DECLARE
    usual_most integer := its.definition ->> 'tenant_max_in_flight';
    -- Smaller turns would cost more than their messages.
    least_share integer := greatest(least(wanted / 16, 32),
        CASE WHEN depth > 1 AND usual_most IS NOT NULL THEN least(usual_most::bigint * depth, 64) END, 1);
    -- About one claim in ten goes first to a lower priority, if its work has been due for 10 s.
    helps_starved boolean := hashint8(new_token) % 10 = 0;
    moment timestamptz := clock_timestamp();
    level integer;
    tenants text[];
    slots bigint[];
    starts bigint[];
    any_rate boolean := false;
    share integer;
    got record;
    claims {schema}.run[] := '{}';
BEGIN
    INSERT INTO ticket (route, epoch, priority, tenant, due)
    SELECT its.id, its.epoch, 0, '', due FROM (SELECT due FROM line(its.id, its.epoch, 0, '') LIMIT 1) plain
    WHERE due <= moment AND NOT EXISTS (SELECT FROM ticket WHERE route = its.id AND epoch = its.epoch AND tenant = '' AND priority = 0);

    -- Each of the 201 priorities may use up a round on keys that wait for a lower one's lone messages.
    FOR round IN 0..231 LOOP
        SELECT priority INTO level FROM first_tickets(its.id, its.epoch) first WHERE due <= moment
        ORDER BY CASE WHEN helps_starved AND round = 0
            AND (SELECT due FROM line(its.id, its.epoch, first.priority, first.tenant) LIMIT 1) < moment - interval '10 s'
            THEN due END, priority DESC LIMIT 1;
        EXIT WHEN NOT FOUND;
        -- Lines may have less than their share, so each round looks at more of them.
        tenants := ARRAY(
            SELECT tenant FROM (
                SELECT tenant, due FROM ticket
                WHERE route = its.id AND epoch = its.epoch AND priority = level AND due < held() AND due <= moment
                ORDER BY due LIMIT least((wanted - 1) / least_share + 1, room) << least(round, 8)
            ) oldest GROUP BY tenant ORDER BY min(due));
        share := greatest((wanted - 1) / cardinality(tenants) + 1, least_share);
        IF is_limited THEN
            SELECT array_agg(its_room.slots), array_agg(its_room.starts), bool_or(rate_limit IS NOT NULL) INTO slots, starts, any_rate
            FROM unnest(tenants) name, tenant_room(its.id, its.epoch, name COLLATE "C", usual_most, moment) its_room;
        END IF;
        got := take_runs(me, new_token, its, open_lines(its, level, tenants, share, slots, starts, depth),
            wanted, room, CASE WHEN any_rate THEN 1 ELSE least(depth, share) END, false, any_cancelled);
        PERFORM end_turns(its, level, tenants[:coalesce(got.last_line, cardinality(tenants))], got.claims, is_limited, any_rate);
        IF got.messages > 0 THEN
            claims := claims || got.claims;
            wanted := wanted - got.messages;
            room := room - got.slots;
            EXIT WHEN wanted <= 0 OR room <= 0;
            moment := clock_timestamp(); -- the lines that were served may have another turn
        END IF;
    END LOOP;
    RETURN claims;
END $$;
