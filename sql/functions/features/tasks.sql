-- For Django's `get_result`: a message wherever it now is, and its attempts on one route. NULL once it is gone.
CREATE OR REPLACE FUNCTION {schema}.task_details(wanted uuid, route_name text) RETURNS json
LANGUAGE plpgsql STABLE {pinned} AS $$
DECLARE
    outcome record;
BEGIN
    SELECT * INTO outcome FROM job_outcomes(wanted) o WHERE o.route IS NOT DISTINCT FROM route_name;
    RETURN (
        SELECT json_build_object(
            'topic', topic, 'payload', payload, 'enqueued_at', created_at, 'attempts', coalesce(outcome.attempts, 0),
            'updated_at', outcome.updated_at, 'failures', coalesce(failures, (
                SELECT jsonb_agg(a ORDER BY at) FROM attempt a JOIN route r ON r.id = a.route
                WHERE a.id = wanted AND r.name = route_name)))
        FROM (
            SELECT topic, payload, created_at, failures FROM dead_letter WHERE id = wanted
            UNION ALL
            SELECT topic, payload_of(payload, payload_id), created_at, NULL FROM message WHERE seq = outcome.seq
            UNION ALL
            SELECT topic, payload, created_at, NULL FROM outbox WHERE deliver_at > created_at AND id = wanted
            UNION ALL
            SELECT topic, payload_of(payload, payload_id), created_at, NULL FROM ready_with_id(wanted)
            UNION ALL
            SELECT topic, payload_of(payload, payload_id), created_at, NULL FROM message WHERE seq = ANY(likely_seqs(wanted, NULL))
        ) wherever LIMIT 1);
END $$;
