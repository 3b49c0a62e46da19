-- A route's `rate_limit` and `max_in_flight`, over all hosts.

-- Whether the route came free in time. It keeps other claims out until the commit. Otherwise two could pass a
-- limit together, or one could pass over the line that another is serving and start work of a lower priority.
CREATE OR REPLACE FUNCTION {schema}.await_claims(route_id integer) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '200ms' AS $$
BEGIN
    PERFORM pg_advisory_xact_lock('route'::regclass::oid::integer, route_id);
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

-- How many more of a route's messages may be in flight, and how many may start now. Each is NULL for no limit.
-- Runs under the settings of `claim`.
CREATE OR REPLACE FUNCTION {schema}.allowed(its {schema}.route, OUT room bigint, OUT starts bigint) LANGUAGE plpgsql AS $$
BEGIN
    IF its.max_in_flight IS NOT NULL THEN
        room := its.max_in_flight - (
            SELECT coalesce(sum(width), 0) FROM route r, LATERAL (
                SELECT width FROM run WHERE route = r.id AND epoch = r.epoch AND counted ORDER BY tenant OFFSET 0
            ) claims WHERE r.id = its.id);
    END IF;
    IF its.rate_limit IS NOT NULL THEN
        starts := floor(date_part('epoch', clock_timestamp() - unspent_since(its)) * its.rate_limit);
    END IF;
END $$;

-- Unused allowance is kept for one message and a twentieth of a second, so a quiet spell allows no burst.
CREATE OR REPLACE FUNCTION {schema}.unspent_since(its {schema}.route) RETURNS timestamptz
LANGUAGE plpgsql {pinned} AS $$
BEGIN
    RETURN greatest(
        (SELECT least(spent_until, clock_timestamp()) FROM allowance WHERE route = its.id),
        clock_timestamp() - make_interval(secs => 1 / its.rate_limit + 0.05));
END $$;

-- Charges the messages that a claim got to the route's rate.
CREATE OR REPLACE FUNCTION {schema}.spend(its {schema}.route, claims {schema}.run[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO allowance
    SELECT its.id, unspent_since(its) + make_interval(secs => sum(claimed) / its.rate_limit) FROM unnest(claims)
    ON CONFLICT (route) DO UPDATE SET spent_until = excluded.spent_until;
END $$;
