-- Which definition of a route is in effect, while old and new hosts run side by side.
--
-- `relay migrate` deploys its definitions, and so does a host with one that the route never had. A
-- definition that the route has had before may be a rollback, or an old host that has restarted. It is
-- deployed again only when the newer one has been served and has gone. A worker's death changes nothing.
-- needs: core/routes

-- A route's deployed definition.
CREATE OR REPLACE FUNCTION {schema}.deployed(route integer) RETURNS SETOF {schema}.route_definition
LANGUAGE sql STABLE AS $$
    SELECT * FROM {schema}.route_definition d WHERE d.route = $1 ORDER BY generation DESC LIMIT 1
$$;

-- The definitions that some worker has. One of a killed host counts until it is evicted.
CREATE OR REPLACE FUNCTION {schema}.in_service() RETURNS SETOF {schema}.route_definition LANGUAGE sql STABLE AS $$
    SELECT * FROM {schema}.route_definition WHERE digest IN (SELECT unnest(digests) FROM {schema}.heartbeat)
$$;

-- This and the next three need the routes lock, and run under their callers' settings.
CREATE OR REPLACE FUNCTION {schema}.deploy(route_id integer, its_digest text, wanted jsonb, migrating boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    next_generation bigint := coalesce((SELECT generation FROM deployed(route_id)), 0) + 1;
    old_name text := (SELECT name FROM route WHERE id = route_id);
BEGIN
    INSERT INTO route_definition (route, digest, generation, definition, deployed_at, by_migrate)
    VALUES (route_id, its_digest, next_generation, wanted, clock_timestamp(), migrating)
    ON CONFLICT (route, digest) DO UPDATE SET generation = next_generation, deployed_at = clock_timestamp(),
        by_migrate = migrating, served = false, left_at = NULL;
    DELETE FROM route_definition WHERE route = route_id AND generation < next_generation - 100
        AND digest NOT IN (SELECT digest FROM in_service());
    UPDATE route SET name = wanted ->> 'name', definition = wanted,
        topics = ARRAY(SELECT jsonb_array_elements_text(wanted -> 'topics'))
    WHERE id = route_id AND definition <> wanted;
    UPDATE heartbeat SET routes = routes - old_name || jsonb_build_object(wanted ->> 'name', routes -> old_name)
    WHERE old_name <> wanted ->> 'name' AND routes ? old_name;
END $$;

-- The route that a definition is for, under its present or a former name. It is made if there is none.
CREATE OR REPLACE FUNCTION {schema}.route_for(given jsonb, names_in_use text[]) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    since timestamptz := coalesce((given ->> 'since')::timestamptz, now() - make_interval(secs => (given ->> 'ago')::float8));
    route_id integer := coalesce(
        (SELECT id FROM route WHERE name = given ->> 'name'),
        (SELECT min(id) FROM route WHERE name <> ALL(names_in_use)
            AND (given -> 'formerly' ? name OR definition -> 'formerly' ? (given ->> 'name'))));
BEGIN
    IF route_id IS NULL THEN
        INSERT INTO route (name, topics, ordered, dead_holds_key, history_since, history_after)
        VALUES (given ->> 'name', '{}', true, true, since, CASE WHEN since IS NOT NULL THEN 0 END)
        RETURNING id INTO route_id;
    END IF;
    RETURN route_id;
END $$;

-- Hears the definitions of 'migrate', of a 'host' that starts or of a 'worker' that connects.
CREATE OR REPLACE FUNCTION {schema}.consider(definitions jsonb, sender text)
RETURNS TABLE (given jsonb, route_id integer, its_digest text) LANGUAGE plpgsql AS $$
DECLARE
    names text[] := ARRAY(SELECT d ->> 'name' FROM jsonb_array_elements(definitions) d);
    beating jsonb := (
        SELECT coalesce(jsonb_object_agg(name, true), '{}') FROM heartbeat, jsonb_object_keys(routes) name
        WHERE expires_at > now());
    wanted jsonb;
    top {schema}.route_definition;
    rival text;
BEGIN
    PERFORM pg_advisory_xact_lock(lock_key('intake')); -- so all new routes start at the same message
    PERFORM pg_advisory_xact_lock(lock_key('routes'));
    PERFORM repair_sequences();
    FOR given IN SELECT jsonb_array_elements(definitions) LOOP
        route_id := route_for(given, names);
        IF sender <> 'worker' AND given ? 'formerly' THEN
            SELECT name INTO rival FROM route WHERE given -> 'formerly' ? name AND id <> route_id;
            IF FOUND THEN
                RAISE 'route % cannot take over from %, since both exist. Let % finish and remove it, or drop `formerly`',
                    given ->> 'name', rival, rival;
            END IF;
        END IF;
        wanted := given - '{served, since, ago}'::text[];
        -- With the id, since a route that was renamed may once have had this very definition.
        its_digest := left(encode(sha256(convert_to(route_id || wanted::text, 'UTF8')), 'base64'), 16);
        SELECT * INTO top FROM deployed(route_id);
        IF top.digest = its_digest THEN
            UPDATE route_definition SET by_migrate = true, deployed_at = clock_timestamp(), served = false
            WHERE route = route_id AND digest = its_digest AND sender = 'migrate';
        ELSIF sender = 'migrate'
            OR NOT EXISTS (SELECT FROM route_definition WHERE route = route_id AND digest = its_digest)
            OR sender = 'host' AND (top.served OR NOT top.by_migrate) AND NOT beating ? (top.definition ->> 'name')
        THEN
            PERFORM deploy(route_id, its_digest, wanted, sender = 'migrate');
        END IF;
        UPDATE route_definition SET started_at = clock_timestamp()
        WHERE route = route_id AND digest = its_digest AND sender = 'host';
        RETURN NEXT;
    END LOOP;
END $$;

-- Puts the deployed definitions into effect. While workers have others, nothing that they count on is taken
-- away: a route takes all their topics, and keeps order if any of them does.
CREATE OR REPLACE FUNCTION {schema}.refresh_routes() RETURNS void LANGUAGE plpgsql {scanning} AS $$
DECLARE
    widened integer[];
BEGIN
    UPDATE route_definition d SET served = d.served OR seen.in_use, left_at = CASE WHEN NOT seen.in_use THEN now() END
    FROM (SELECT route, digest, digest IN (SELECT digest FROM in_service()) AS in_use FROM route_definition) seen
    WHERE (d.route, d.digest) = (seen.route, seen.digest)
        AND CASE WHEN seen.in_use THEN d.left_at IS NOT NULL OR NOT d.served ELSE d.left_at IS NULL END;

    WITH voices AS (
        -- A host that was started after the deploy has a say in the limits too.
        SELECT d.route, d.definition, d.digest = top.digest OR d.started_at > top.deployed_at AS is_recent
        FROM route r, deployed(r.id) top, route_definition d
        WHERE d.route = r.id AND (d.digest = top.digest OR d.left_at IS NULL)
    ), merged AS (
        SELECT route, bool_or((definition -> 'ordered') = 'true') AS ordered,
            bool_or((definition -> 'dead_holds_key') = 'true') AS dead_holds_key,
            min((definition ->> 'rate_limit')::float8) FILTER (WHERE is_recent) AS rate_limit,
            min((definition ->> 'max_in_flight')::integer) FILTER (WHERE is_recent) AS max_in_flight,
            jsonb_path_query_array(jsonb_agg(definition -> 'topics'), '$[*][*]') AS topics
        FROM voices GROUP BY route
    ), fresh AS (
        SELECT merged.*, as_likes(patterns) AS likes, as_regexes(patterns) AS regexes
        FROM merged, LATERAL (SELECT ARRAY(SELECT jsonb_array_elements_text(topics)) AS patterns) p
    ), changed AS (
        UPDATE route r SET (likes, regexes, ordered, dead_holds_key, rate_limit, max_in_flight)
            = (f.likes, f.regexes, f.ordered, f.dead_holds_key, f.rate_limit, f.max_in_flight)
        FROM fresh f JOIN route before ON before.id = f.route
        WHERE r.id = f.route AND (r.likes, r.regexes, r.ordered, r.dead_holds_key, r.rate_limit, r.max_in_flight)
            IS DISTINCT FROM (f.likes, f.regexes, f.ordered, f.dead_holds_key, f.rate_limit, f.max_in_flight)
        RETURNING r.id, NOT (f.likes <@ before.likes AND f.regexes <@ before.regexes) AS is_wider
    )
    SELECT array_agg(id) INTO widened FROM changed WHERE is_wider;
    IF widened IS NOT NULL THEN
        -- Compiling a bad pattern must fail here, and not in every later intake.
        PERFORM '' ~ regex FROM route, unnest(regexes) regex WHERE id = ANY(widened);
        PERFORM fall_behind(widened);
    END IF;
END $$;

-- For `relay migrate`. `definitions` is a JSON array.
CREATE OR REPLACE FUNCTION {schema}.register(definitions jsonb) RETURNS void LANGUAGE plpgsql {scanning} AS $$
BEGIN
    PERFORM FROM consider(definitions, 'migrate');
    PERFORM refresh_routes();
    PERFORM drop_floors();
END $$;

-- For a host that starts. Returns the routes for which a newer definition stays deployed.
CREATE OR REPLACE FUNCTION {schema}.register_host(definitions jsonb) RETURNS text[] LANGUAGE plpgsql {scanning} AS $$
DECLARE
    own text[] := ARRAY(SELECT its_digest FROM consider(definitions, 'host'));
BEGIN
    PERFORM refresh_routes();
    PERFORM drop_floors(); -- whatever was done to the outbox while no host ran, intake looks at all of it once
    RETURN ARRAY(
        SELECT d.definition ->> 'name' FROM route_definition d, deployed(d.route) top
        WHERE d.digest = ANY(own) AND d.digest <> top.digest ORDER BY 1);
END $$;

-- For a worker that has its row in `heartbeat`. Returns the ids of the routes that it serves, by its names for them.
CREATE OR REPLACE FUNCTION {schema}.enrol(me text, definitions jsonb) RETURNS jsonb LANGUAGE plpgsql {scanning} AS $$
DECLARE
    ids jsonb;
    own text[];
BEGIN
    SELECT coalesce(jsonb_object_agg(given ->> 'name', route_id), '{}'), coalesce(array_agg(its_digest), '{}')
    INTO ids, own FROM consider(definitions, 'worker') WHERE given -> 'served' IS DISTINCT FROM 'false';
    UPDATE heartbeat SET digests = own, routes = (
        SELECT coalesce(jsonb_object_agg(r.name, d.definition -> 'topics'), '{}')
        FROM route_definition d JOIN route r ON r.id = d.route WHERE d.digest = ANY(own))
    WHERE worker = me;
    PERFORM refresh_routes();
    RETURN ids;
END $$;

-- A host calls this now and then. It returns the digests that its `workers` have, and `had` is what it
-- returned the last time. A difference means that the host has reloaded, or is stopping.
CREATE OR REPLACE FUNCTION {schema}.review_routes(workers text[], had text[]) RETURNS text[]
LANGUAGE plpgsql {scanning} AS $$
DECLARE
    own text[] := ARRAY(SELECT DISTINCT unnest(digests) FROM heartbeat WHERE worker = ANY(workers));
    rival record;
BEGIN
    IF own <@ had AND NOT EXISTS (
        SELECT FROM route r, deployed(r.id) top, route_definition d
        WHERE d.route = r.id AND d.left_at IS NULL AND top.left_at IS NOT NULL
    ) THEN
        RETURN own;
    END IF;
    PERFORM pg_advisory_xact_lock(lock_key('routes'));
    UPDATE route_definition SET started_at = clock_timestamp()
    WHERE had <> '{}' AND digest = ANY(own) AND digest <> ALL(had);
    FOR rival IN
        SELECT DISTINCT ON (r.id) d.*, r.name, top.by_migrate AND NOT top.served AS is_awaited,
            -- Its host may only be restarting. A definition that no migration named goes when its host gives it up.
            top.digest = ANY(had) AND NOT top.by_migrate OR top.left_at < now() - interval '5 minutes' AS has_gone,
            top.deployed_at < now() - interval '15 minutes' AS is_overdue
        FROM route r, deployed(r.id) top, route_definition d
        WHERE d.route = r.id AND d.left_at IS NULL AND top.left_at IS NOT NULL
            AND (NOT top.by_migrate OR d.started_at > top.deployed_at)
        ORDER BY r.id, d.generation DESC
    LOOP
        IF rival.has_gone AND NOT rival.is_awaited THEN
            PERFORM deploy(rival.route, rival.digest, rival.definition, false);
        ELSIF rival.is_awaited AND rival.is_overdue THEN
            PERFORM report_problem('deploy ' || rival.name,
                format('No host has run route %s as relay migrate last registered it, and that is still in effect', rival.name),
                'Finish the deploy. To undo it, run relay migrate with the code and settings that the hosts have.', 15);
        END IF;
    END LOOP;
    PERFORM refresh_routes();
    RETURN own;
END $$;
