-- Changing schedules at run time. Hosts work out the times, so each change takes effect at their next look.

-- A host renews `seen_at` every few seconds while its settings or code declare the schedule.
CREATE OR REPLACE FUNCTION {schema}.is_declared(it {schema}.schedule) RETURNS boolean LANGUAGE sql STABLE
RETURN NOT it.stored AND it.seen_at > now() - interval '1 minute';

-- False if a host declares the name. `timing` is for people to read.
CREATE OR REPLACE FUNCTION {schema}.store_schedule(its_name text, given jsonb, its_timing text) RETURNS boolean
LANGUAGE plpgsql {pinned} AS $$
BEGIN
    INSERT INTO schedule AS s (name, timing, topic, fingerprint, seen_at, definition)
    VALUES (its_name, its_timing, coalesce(given ->> 'topic', 'schedule.' || its_name),
        left(encode(sha256(convert_to(given::text, 'UTF8')), 'hex'), 16), clock_timestamp(), given)
    ON CONFLICT (name) DO UPDATE SET timing = excluded.timing, topic = excluded.topic,
        fingerprint = excluded.fingerprint, definition = given, fault = NULL, seen_at = excluded.seen_at,
        next_at = CASE WHEN (s.definition -> 'cron', s.definition -> 'every', s.definition -> 'timezone')
            IS NOT DISTINCT FROM (given -> 'cron', given -> 'every', given -> 'timezone') THEN s.next_at END
    WHERE NOT is_declared(s);
    RETURN FOUND;
END $$;

-- Only a host can read a cron expression. One that it cannot is reported as a problem.
CREATE OR REPLACE FUNCTION {schema}.add_schedule(
    name text, cron text DEFAULT NULL, every interval DEFAULT NULL, timezone text DEFAULT NULL,
    topic text DEFAULT NULL, payload json DEFAULT NULL, key text DEFAULT NULL, headers jsonb DEFAULT NULL,
    priority integer DEFAULT NULL, tenant text DEFAULT NULL, expires_in interval DEFAULT NULL,
    overlap boolean DEFAULT NULL
) RETURNS void LANGUAGE plpgsql {pinned} AS $$
BEGIN
    IF num_nonnulls(cron, every) <> 1 THEN
        RAISE invalid_parameter_value USING MESSAGE = 'give either cron => ''0 3 * * *'' or every => ''10 minutes''';
    END IF;
    IF NOT store_schedule(name, jsonb_strip_nulls(jsonb_build_object(
        'cron', cron, 'every', date_part('epoch', every), 'timezone', timezone, 'topic', topic,
        'payload', payload::text, 'key', key, 'headers', headers, 'priority', priority, 'tenant', tenant,
        'expires_in', date_part('epoch', expires_in), 'overlap', overlap)), coalesce(cron, 'every ' || every))
    THEN
        RAISE unique_violation USING MESSAGE =
            format('a running host declares the schedule %s. Change it there, or use another name', name);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION {schema}.remove_schedule(name text) RETURNS boolean LANGUAGE plpgsql {pinned} AS $$
BEGIN
    DELETE FROM schedule s WHERE s.name = remove_schedule.name AND NOT is_declared(s);
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION {schema}.pause_schedule(name text) RETURNS boolean LANGUAGE plpgsql {pinned} AS $$
BEGIN
    UPDATE schedule s SET paused = true WHERE s.name = pause_schedule.name;
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION {schema}.resume_schedule(name text) RETURNS boolean LANGUAGE plpgsql {pinned} AS $$
BEGIN
    UPDATE schedule s SET paused = false WHERE s.name = resume_schedule.name;
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION {schema}.fire_schedule(name text) RETURNS boolean LANGUAGE plpgsql {pinned} AS $$
BEGIN
    UPDATE schedule s SET asked_at = now() WHERE s.name = fire_schedule.name;
    RETURN FOUND;
END $$;
