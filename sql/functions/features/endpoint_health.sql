-- What workers say of endpoints, and what follows from it. Nothing here waits for an endpoint's row, since
-- an application's open transaction may hold it.

-- The arrays describe one attempt each, with times in microseconds. `details` has the error, key and reply of those that have any.
CREATE OR REPLACE FUNCTION {schema}.record_attempts(
    endpoints uuid[], message_ids uuid[], topics json, attempts integer[], agos bigint[], durations bigint[],
    statuses integer[], details jsonb
) RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    INSERT INTO endpoint_attempt (endpoint, at, message_id, topic, attempt, seconds, status, error, key_hash, reply)
    SELECT endpoint, moment - ago * interval '1 microsecond', message_id, topic, attempt, duration / 1e6::float8, status,
        detail ->> 0, hashtextextended((detail ->> 1) COLLATE "C", 0), detail ->> 2
    FROM (
        SELECT unnest(endpoints) AS endpoint, unnest(message_ids) AS message_id, json_array_elements_text(topics) AS topic,
            unnest(attempts) AS attempt, unnest(agos) AS ago, unnest(durations) AS duration, unnest(statuses) AS status,
            jsonb_array_elements(details) AS detail
    ) made;
END $$;

CREATE OR REPLACE FUNCTION {schema}.erase_endpoint_replies(its_key text) RETURNS void LANGUAGE plpgsql {pinned} AS $$
BEGIN
    UPDATE endpoint_attempt SET reply = NULL, key_hash = NULL WHERE key_hash = hashtextextended(its_key COLLATE "C", 0);
END $$;

-- Enqueues the event `relay.endpoint.WHAT` for the routes that ask for it by name. A route that takes
-- everything would pass it on to outsiders, and with no route at all it would wait for ever.
CREATE OR REPLACE FUNCTION {schema}.tell_of_endpoint(e {schema}.endpoint, what text) RETURNS void
LANGUAGE plpgsql {scanning} AS $$
DECLARE
    its_topic text := 'relay.endpoint.' || what;
    its_id uuid := gen_random_uuid();
BEGIN
    INSERT INTO outbox (id, only_route, topic, key, headers, payload)
    SELECT its_id, id, its_topic, e.id::text, jsonb_strip_nulls(jsonb_build_object('tenant', e.tenant)), json_build_object(
        'endpoint', e.id, 'route', e.route, 'tenant', e.tenant, 'description', e.description,
        'origin', substring(e.url FROM '^[^/]+//[^/?#]+'), 'failing_since', e.failing_since,
        'reason', coalesce(e.disabled_reason, e.last_error))
    FROM route WHERE EXISTS (SELECT FROM unnest(likes) pattern WHERE pattern ^@ 'relay.' AND its_topic LIKE pattern);
END $$;

-- Records a JSON array of news, at most one for each endpoint. Returns those that it passed over for being
-- `locked`, and those that it has `disabled`.
CREATE OR REPLACE FUNCTION {schema}.report_endpoints(reports json, OUT locked text[], OUT disabled text[])
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    news record;
    was endpoint;
    e endpoint;
BEGIN
    locked := '{}';
    disabled := '{}';
    FOR news IN SELECT * FROM json_to_recordset(reports)
        AS (id uuid, url text, error text, backoffs integer, hold float8, gone boolean)
    LOOP
        SELECT * INTO was FROM endpoint WHERE id = news.id FOR NO KEY UPDATE SKIP LOCKED;
        IF NOT FOUND THEN
            locked := locked || ARRAY(SELECT id::text FROM endpoint WHERE id = news.id);
        END IF;
        CONTINUE WHEN was.url IS DISTINCT FROM news.url OR was.disabled_at IS NOT NULL;
        -- A success ends no hold, since its request may have left before the one that was told to wait.
        UPDATE endpoint SET last_error = news.error, backoffs = news.backoffs,
            held_until = greatest(held_until, moment + make_interval(secs => nullif(news.hold, 0))),
            failing_since = CASE WHEN news.error IS NOT NULL THEN coalesce(failing_since, moment) END,
            last_failure_at = CASE WHEN news.error IS NOT NULL THEN moment ELSE last_failure_at END,
            told_of_failing = told_of_failing AND news.error IS NOT NULL
        WHERE id = news.id RETURNING * INTO e;
        IF news.gone THEN
            UPDATE endpoint SET disabled_at = moment, disabled_reason = 'it answered 410 Gone'
            WHERE id = news.id RETURNING * INTO e;
            PERFORM tell_of_endpoint(e, 'disabled');
            disabled := disabled || e.id::text;
        ELSIF was.told_of_failing AND NOT e.told_of_failing THEN
            PERFORM tell_of_endpoint(e, 'recovered');
        END IF;
    END LOOP;
END $$;

-- Tells of the endpoints that have failed for `notify_after` seconds, and disables those that have for
-- `disable_after`. Time in which no host was trying does not disable one.
CREATE OR REPLACE FUNCTION {schema}.review_endpoints(
    route_name text, notify_after float8, disable_after float8, reason text
) RETURNS TABLE (endpoint_id text, event text, cause text) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    patience interval := make_interval(secs => least(disable_after, 1e10));
    e endpoint;
BEGIN
    FOR e IN
        SELECT * FROM endpoint WHERE route = route_name AND disabled_at IS NULL AND NOT told_of_failing
            AND failing_since <= now() - make_interval(secs => least(notify_after, 1e10))
        LIMIT 200 FOR NO KEY UPDATE SKIP LOCKED
    LOOP
        UPDATE endpoint SET told_of_failing = true WHERE id = e.id;
        PERFORM tell_of_endpoint(e, 'failing');
        RETURN QUERY SELECT e.id::text, 'failing', e.last_error;
    END LOOP;
    FOR e IN
        SELECT * FROM endpoint WHERE route = route_name AND disabled_at IS NULL AND failing_since <= now() - patience
            AND (last_failure_at >= failing_since + patience OR is_held(endpoint))
            AND (told_of_failing OR notify_after >= disable_after)
        LIMIT 200 FOR NO KEY UPDATE SKIP LOCKED
    LOOP
        UPDATE endpoint SET disabled_at = now(), disabled_reason = reason WHERE id = e.id RETURNING * INTO e;
        PERFORM tell_of_endpoint(e, 'disabled');
        RETURN QUERY SELECT e.id::text, 'disabled', reason;
    END LOOP;
END $$;
