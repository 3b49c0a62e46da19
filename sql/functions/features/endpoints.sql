-- Customers' endpoints. A route with `to = "endpoints:"` makes a copy of each message for every endpoint that
-- wants it. The copies belong to a second route, on which each endpoint is a tenant, named by its id.
-- needs: core/runs core/routes

CREATE OR REPLACE FUNCTION {schema}.delivery_route(route_name text) RETURNS integer LANGUAGE sql STABLE
RETURN (SELECT id FROM {schema}.route WHERE name = route_name || '-delivery');

CREATE OR REPLACE FUNCTION {schema}.is_delivery_route(route_name text) RETURNS boolean LANGUAGE sql STABLE
RETURN route_name LIKE '%-delivery' AND EXISTS (SELECT FROM {schema}.route WHERE name = route_name AND topics = '{}');

-- The customer that a message names: '' for none. NULL, which no endpoint has, if it is blank or in doubt.
CREATE OR REPLACE FUNCTION {schema}.tenant_of(headers jsonb) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        SELECT CASE count(DISTINCT value) WHEN 0 THEN '' WHEN 1 THEN nullif(min(value), '') END
        FROM jsonb_each_text(headers) WHERE lower(key) = 'tenant');
END $$;

-- The endpoint that a copy is for. Version 1's copies name it only in their key.
CREATE OR REPLACE FUNCTION {schema}.endpoint_of(key text, headers jsonb) RETURNS uuid LANGUAGE sql IMMUTABLE
RETURN substring(coalesce(headers ->> 'tenant', substr(key, 10)) FROM '^[0-9a-f]{8}(?:-[0-9a-f]{4}){4}[0-9a-f]{8}')::uuid;

-- The endpoints' copies, in the log, of a key's messages. The planner inlines it, and the next two.
CREATE OR REPLACE FUNCTION {schema}.endpoint_copies(its_key text) RETURNS SETOF {schema}.message
LANGUAGE sql STABLE AS $$
    SELECT * FROM {schema}.message m
    WHERE m.is_copy AND hashtext({schema}.original_key(m.key, m.headers)) = hashtext($1)
        AND {schema}.original_key(m.key, m.headers) = $1
$$;

CREATE OR REPLACE FUNCTION {schema}.endpoint_runs(delivery integer, endpoint uuid) RETURNS SETOF {schema}.run
LANGUAGE sql STABLE AS $$
    SELECT r.* FROM {schema}.route d, LATERAL (
        (SELECT * FROM {schema}.run WHERE route = d.id AND epoch = d.epoch AND suspicion < 2 AND tenant = $2::text
            AND priority = ANY(ARRAY(SELECT generate_series(-100, 100)::smallint)) ORDER BY priority, tenant, due)
        UNION ALL
        (SELECT * FROM {schema}.run WHERE route = d.id AND suspicion >= 2 AND tenant = $2::text ORDER BY suspicion, due)
    ) r WHERE d.id = $1
$$;

CREATE OR REPLACE FUNCTION {schema}.endpoint_dead_letters(delivery integer, endpoint uuid)
RETURNS SETOF {schema}.dead_letter LANGUAGE sql STABLE AS $$
    SELECT * FROM {schema}.dead_letter d WHERE d.route = $1 AND d.headers ? 'tenant' AND d.headers ->> 'tenant' = $2::text
$$;

-- Whether a dead letter stops all of an endpoint's messages.
CREATE OR REPLACE FUNCTION {schema}.is_held(e {schema}.endpoint) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT e.has_one_key AND EXISTS (
        SELECT FROM {schema}.endpoint_dead_letters({schema}.delivery_route(e.route), e.id) WHERE held_lane IS NOT NULL)
$$;

-- The triggers run as their owner, so that an application's role needs rights on `endpoint` alone.
CREATE OR REPLACE FUNCTION {schema}.prepare_endpoint() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER {scanning} AS $$
BEGIN
    IF TG_OP = 'INSERT' THEN
        IF delivery_route(NEW.route) IS NULL THEN
            RAISE check_violation USING MESSAGE = format(
                'route %s does not deliver to endpoints. Give it to = "endpoints:" and run relay migrate', NEW.route);
        ELSIF EXISTS (SELECT FROM endpoint_chore WHERE endpoint = NEW.id AND chore = 'remove') THEN
            RAISE check_violation USING MESSAGE = 'a removed endpoint had this id, and its backlog is not yet gone';
        END IF;
        NEW.has_one_key := NEW.serial;
    ELSIF (NEW.id, NEW.tenant) IS DISTINCT FROM (OLD.id, OLD.tenant) THEN
        RAISE check_violation USING MESSAGE =
            'an endpoint keeps its id and tenant, since its backlog is that tenant''s. Add another endpoint';
    END IF;
    NEW.likes := as_likes(NEW.topics);
    NEW.regexes := as_regexes(NEW.topics);
    -- Compiling a bad pattern must fail here, and not in every later fan-out.
    PERFORM '' ~ regex FROM unnest(NEW.regexes) regex;
    IF NEW.disabled_at IS NOT NULL AND NOT NEW.is_behind THEN
        NEW.is_behind := true;
        NEW.unrecoverable := 0;
    END IF;
    IF NEW.disabled_at IS NULL AND (OLD.disabled_at IS NOT NULL OR NEW.url <> OLD.url) THEN
        NEW.disabled_reason := NULL;
        NEW.failing_since := NULL;
        NEW.last_error := NULL;
        NEW.held_until := NULL;
        NEW.backoffs := 0;
        NEW.told_of_failing := false;
    END IF;
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER prepare_endpoint
    BEFORE INSERT OR UPDATE OF id, tenant, url, topics, likes, regexes, disabled_at ON {schema}.endpoint
    FOR EACH ROW EXECUTE FUNCTION {schema}.prepare_endpoint();

-- This runs in the application's transaction, so it locks nothing that the relay ever waits for: only the
-- endpoint's own row of `tenant_limit`. Whatever needs a run is left as a chore.
CREATE OR REPLACE FUNCTION {schema}.follow_endpoint() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER {scanning} AS $$
DECLARE
    its endpoint := CASE WHEN TG_OP = 'DELETE' THEN OLD ELSE NEW END;
    its_delivery integer := delivery_route(its.route);
BEGIN
    IF its_delivery IS NULL THEN
        RETURN NULL;
    END IF;
    INSERT INTO tenant_limit AS was (route, tenant, max_in_flight, rate_limit, held_until)
    VALUES (its_delivery, its.id::text, CASE WHEN its.serial OR its.backoffs > 0 THEN 1 ELSE its.max_in_flight END,
        its.rate_limit, CASE WHEN TG_OP = 'DELETE' OR its.disabled_at IS NOT NULL THEN 'infinity' ELSE its.held_until END)
    ON CONFLICT (route, tenant) DO UPDATE
        SET max_in_flight = excluded.max_in_flight, rate_limit = excluded.rate_limit, held_until = excluded.held_until
        WHERE was IS DISTINCT FROM excluded;
    IF TG_OP = 'DELETE' THEN
        INSERT INTO endpoint_chore (endpoint, delivery, chore) VALUES (its.id, its_delivery, 'remove');
    ELSIF NEW.disabled_at IS NULL AND (OLD.disabled_at IS NOT NULL OR NEW.url <> OLD.url) THEN
        INSERT INTO endpoint_chore (endpoint, delivery, chore) VALUES (its.id, its_delivery, 'retry');
    END IF;
    RETURN NULL;
END $$;
CREATE OR REPLACE TRIGGER follow_endpoint
    AFTER INSERT OR DELETE OR UPDATE OF url, disabled_at, serial, max_in_flight, rate_limit, held_until, backoffs
    ON {schema}.endpoint FOR EACH ROW EXECUTE FUNCTION {schema}.follow_endpoint();
REVOKE EXECUTE ON FUNCTION {schema}.prepare_endpoint, {schema}.follow_endpoint FROM PUBLIC;
