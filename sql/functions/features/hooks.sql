-- Gives a copy of each new dead letter to the routes of its `after_dead` functions.
CREATE OR REPLACE FUNCTION {schema}.copy_for_after_dead() RETURNS trigger LANGUAGE plpgsql {scanning} AS $$
DECLARE
    its_route text := (SELECT name FROM route WHERE id = NEW.route);
BEGIN
    INSERT INTO outbox (only_route, created_at, id, topic, key, priority, payload, payload_bytes, headers)
    SELECT hook.id, NEW.created_at, NEW.id, NEW.topic, NEW.key, NEW.priority, NEW.payload, NEW.payload_bytes,
        -- As much about the last attempt as there is room for beside the message's own headers.
        coalesce((
            SELECT headers FROM (VALUES (4000, 2000), (0, 200), (0, 0)) most(traceback, error),
                LATERAL (SELECT coalesce(NEW.headers, '{}') || jsonb_build_object('relay-last-attempt', jsonb_build_object(
                    'route', its_route, 'number', NEW.attempts, 'error', left(NEW.error, most.error),
                    'traceback', nullif(right(NEW.failures -> -1 ->> 'traceback', most.traceback), ''))::text) AS headers) h
            WHERE octet_length(headers::text) <= 16384 ORDER BY most.error DESC LIMIT 1), NEW.headers)
    FROM route hook WHERE hook.definition -> 'after_dead' ? its_route;
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER copy_for_after_dead AFTER INSERT ON {schema}.dead_letter FOR EACH ROW
    EXECUTE FUNCTION {schema}.copy_for_after_dead();
