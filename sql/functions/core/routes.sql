-- Which topics each route takes.

-- Shell-style patterns become LIKE patterns, which need no compiling, unless they hold a [set].
CREATE OR REPLACE FUNCTION {schema}.as_likes(patterns text[]) RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT ARRAY(
        SELECT DISTINCT translate(regexp_replace(pattern, '[\\%_]', '\\\&', 'g'), '*?', '%_')
        FROM unnest(patterns) pattern WHERE pattern !~ '\[.+\]' ORDER BY 1)
$$;

CREATE OR REPLACE FUNCTION {schema}.as_regexes(patterns text[]) RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT ARRAY(
        SELECT DISTINCT '^' || (
            SELECT string_agg(CASE
                WHEN part[1] = '*' THEN '.*'
                WHEN part[1] = '?' THEN '.'
                WHEN part[1] ~ '^\[!..' THEN '[^' || regexp_replace(substr(part[1], 3, length(part[1]) - 3), '[][\\^]', '\\\&', 'g') || ']'
                WHEN part[1] ~ '^\[..' THEN '[' || regexp_replace(substr(part[1], 2, length(part[1]) - 2), '[][\\^]', '\\\&', 'g') || ']'
                ELSE regexp_replace(part[1], '[][\\^$.|+(){}]', '\\\&')
            END, '' ORDER BY n)
            FROM regexp_matches(pattern, '\[(?:!.|[^!])[^]]*\]|.', 'g') WITH ORDINALITY parts(part, n)
        ) || '$'
        FROM unnest(patterns) pattern WHERE pattern ~ '\[.+\]' ORDER BY 1)
$$;

CREATE OR REPLACE FUNCTION {schema}.matches(topic text, likes text[], regexes text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN topic LIKE ANY(likes) OR topic ~ ANY(regexes);

-- A Django task is a call with its arguments. Only a pattern that names tasks takes one, so that a
-- route for everything neither sends it outside nor uses it up before its own route exists.
CREATE OR REPLACE FUNCTION {schema}.names_task(topic text, likes text[], regexes text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN {schema}.matches(topic,
    ARRAY(SELECT pattern FROM unnest(likes) pattern WHERE pattern ^@ 'django.tasks.'),
    ARRAY(SELECT pattern FROM unnest(regexes) pattern WHERE pattern ^@ '^django\.tasks\.'));

CREATE OR REPLACE FUNCTION {schema}.takes(topic text, likes text[], regexes text[]) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN CASE WHEN topic ^@ 'django.tasks.' THEN {schema}.names_task(topic, likes, regexes)
    ELSE {schema}.matches(topic, likes, regexes) END;

-- While live workers disagree about a route's topics, it takes them all. Needs the routes lock.
CREATE OR REPLACE FUNCTION {schema}.refresh_routes() RETURNS void LANGUAGE plpgsql {scanning} AS $$
BEGIN
    UPDATE route r SET likes = fresh.likes, regexes = fresh.regexes,
        unrouted_after = (SELECT min(seq) - 1 FROM message WHERE routes = '{}')
    FROM (
        SELECT id, as_likes(patterns) AS likes, as_regexes(patterns) AS regexes
        FROM route, LATERAL (SELECT topics || ARRAY(
            SELECT jsonb_array_elements_text(h.routes -> name) FROM heartbeat h) AS patterns) everyone
    ) fresh
    WHERE r.id = fresh.id AND (r.likes, r.regexes) <> (fresh.likes, fresh.regexes);
    -- Compiling a bad pattern must fail here, and not in every later intake.
    PERFORM '' ~ regex FROM route, unnest(regexes) regex;
END $$;

-- `definitions` is a JSON array. Under the intake lock, so all of them start at the same message.
CREATE OR REPLACE FUNCTION {schema}.register(definitions jsonb, by_worker text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql {scanning} AS $$
DECLARE
    given record;
BEGIN
    PERFORM pg_advisory_xact_lock(lock_key('intake'));
    PERFORM pg_advisory_xact_lock(lock_key('routes'));
    FOR given IN SELECT * FROM jsonb_array_elements(definitions) AS whole(definition), jsonb_to_record(definition)
        AS parts(name text, topics text[], ordered boolean, dead_holds_key boolean, rate_limit float8,
            max_in_flight integer, since timestamptz, ago float8)
    LOOP
        given.since := coalesce(given.since, now() - make_interval(secs => given.ago));
        INSERT INTO route (name, topics, ordered, dead_holds_key, history_since, history_after)
        SELECT given.name, '{}', true, true, given.since, CASE WHEN given.since IS NOT NULL THEN 0 END
        WHERE NOT EXISTS (SELECT FROM route WHERE name = given.name);
        UPDATE route SET topics = given.topics, ordered = given.ordered, dead_holds_key = given.dead_holds_key,
            rate_limit = given.rate_limit, max_in_flight = given.max_in_flight, registered_by = by_worker,
            definition = given.definition
        WHERE name = given.name;
    END LOOP;
    PERFORM refresh_routes();
    -- Whatever was done to the outbox while no host was running, intake looks at all of it once.
    UPDATE outbox_floor SET floor = DEFAULT, candidate = DEFAULT, candidate_writers = DEFAULT;
END $$;

-- Does one step of giving new routes the unrouted messages and the history that they asked for.
-- These go back into the outbox in their old order, ahead of all that producers wrote. Intake takes
-- nothing until no route is behind, so the size of the job bounds no statement and breaks no order.
CREATE OR REPLACE FUNCTION {schema}.catch_up(step integer) RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    behind route;
    upto bigint;
    ahead CONSTANT bigint := -(1::bigint << 62);
BEGIN
    IF NOT pg_try_advisory_xact_lock(lock_key('routes')) THEN
        RETURN;
    END IF;
    SELECT * INTO behind FROM route WHERE unrouted_after IS NOT NULL OR history_after IS NOT NULL LIMIT 1;

    IF behind.history_after IS NOT NULL THEN
        upto := stretch_end(behind.history_after, pg_sequence_last_value('last_seq'), step);
        INSERT INTO outbox (position, created_at, id, only_route, topic, key, headers, payload, payload_bytes)
        OVERRIDING SYSTEM VALUE
        SELECT ahead + seq, created_at, id, behind.id, topic, key, headers, payload, payload_bytes FROM message
        WHERE seq > behind.history_after AND seq <= upto AND taken_at >= behind.history_since
            AND routes <> '{}' AND NOT is_copy AND takes(topic, behind.likes, behind.regexes);
        UPDATE route SET history_after = upto WHERE id = behind.id;
    ELSE
        upto := stretch_end(
            (SELECT min(seq) - 1 FROM message WHERE routes = '{}' AND seq > behind.unrouted_after),
            pg_sequence_last_value('last_seq'), step);
        WITH adopted AS (
            DELETE FROM message WHERE routes = '{}' AND seq > behind.unrouted_after AND seq <= upto
                AND takes(topic, behind.likes, behind.regexes)
            RETURNING *
        )
        INSERT INTO outbox (position, created_at, id, topic, key, headers, payload, payload_bytes)
        OVERRIDING SYSTEM VALUE
        SELECT ahead + seq, created_at, id, topic, key, headers, payload, payload_bytes FROM adopted;
        UPDATE route SET unrouted_after = upto WHERE id = behind.id;
    END IF;
    IF upto IS NOT NULL THEN
        UPDATE outbox_floor SET floor = ahead;
    END IF;
END $$;
