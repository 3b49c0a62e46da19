-- These share a connection with heartbeats and waking, so each call does a small, bounded piece of work.

-- What each route owes in some pages of the runs, as the view `backlog` has it for all of them.
-- With no `first_page` it counts them all by their index, which passes over the pages of dead ones.
CREATE OR REPLACE FUNCTION {schema}.count_runs(first_page bigint, pages integer)
RETURNS TABLE (
    route_id integer, pending bigint, due_now bigint, retrying bigint, held_keys bigint, oldest_seconds float8,
    waiting_seconds float8
) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    start tid := format('(%s,0)', coalesce(first_page, 0));
    stop tid := format('(%s,0)', coalesce(first_page + pages, 0));
BEGIN
    RETURN QUERY
    SELECT route, messages - held, coalesce(come_due, 0), failing, held, seconds_waited(oldest), seconds_waited(waiting)
    FROM (
        SELECT route, sum(size)::bigint AS messages,
            (sum(size) FILTER (WHERE due <= now() AND NOT is_parked))::bigint AS come_due,
            count(*) FILTER (WHERE attempts > 0 AND due < held()) AS failing,
            count(*) FILTER (WHERE due = held()) AS held,
            min(first_seq) FILTER (WHERE due < held() AND NOT is_parked) AS oldest,
            min(first_seq) FILTER (WHERE due < held() AND NOT is_parked AND (attempts > 0 OR size > claimed AND (
                due <= now() OR route IN (SELECT id FROM route WHERE slowed_until > now())))) AS waiting
        FROM (
            SELECT * FROM run WHERE ctid >= start AND ctid < stop
            UNION ALL
            SELECT live.* FROM route r, runs_of(r.id, r.epoch) live WHERE first_page IS NULL
            OFFSET 0 -- or the grouping would talk the planner into the whole primary key
        ) counted_now, LATERAL (SELECT tenant <> '' AND (route, tenant) IN (SELECT * FROM parked_tenant) AS is_parked) hold
        GROUP BY route
    ) owed;
END $$;

-- What belongs to no route yet. Counting stops at `most`; a longer outbox is estimated from its positions.
-- `run_pages` is NULL while the runs are few enough to count in one step.
CREATE OR REPLACE FUNCTION {schema}.count_unowned(
    most integer, OUT run_pages bigint, OUT waiting bigint, OUT oldest_seconds float8, OUT unrouted bigint
) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    since timestamptz;
BEGIN
    IF EXISTS (SELECT FROM route r, runs_of(r.id, r.epoch) OFFSET most) THEN
        run_pages := pg_relation_size('run') / current_setting('block_size')::integer;
    END IF;
    SELECT CASE WHEN count(*) < most OR min(position) < 0 THEN count(*) ELSE
        (SELECT max(position) FROM outbox WHERE deliver_at IS NULL OR deliver_at <= created_at) - min(position) + 1 END,
        min(created_at) FILTER (WHERE only_route IS NULL)
    INTO waiting, since
    FROM (SELECT position, created_at, only_route FROM ready_rows() LIMIT most) ready;
    SELECT waiting + count(*), greatest(date_part('epoch', now() - least(since, min(deliver_at))), 0)
    INTO waiting, oldest_seconds
    FROM (
        SELECT deliver_at FROM outbox WHERE deliver_at > created_at AND deliver_at <= now()
        ORDER BY deliver_at LIMIT most
    ) come_due;
    unrouted := (SELECT count(*) FROM (SELECT FROM message WHERE is_unrouted(routes) ORDER BY seq LIMIT most) some_of_them);
END $$;

-- `blocked` is the part of `count_runs`' due messages that wait for a lone message.
CREATE OR REPLACE FUNCTION {schema}.describe_routes(most integer) RETURNS TABLE (
    route_id integer, blocked bigint, route_name text, is_paused boolean, unreachable boolean, failing boolean,
    to_customers boolean, dead_letters bigint
) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    behind jsonb := (
        SELECT jsonb_object_agg(route, size)
        FROM (SELECT route, sum(size) AS size FROM blocked_keys(most / 10) WHERE due <= now() GROUP BY route) by_route);
BEGIN
    RETURN QUERY SELECT r.id, coalesce((behind ->> r.id::text)::bigint, 0), r.name, r.paused,
        r.unreachable_since IS NOT NULL, failing_since(r.id) IS NOT NULL, is_delivery_route(r.name),
        (SELECT count(*) FROM (SELECT FROM dead_letter WHERE route = r.id ORDER BY seq LIMIT most) some_of_them)
    FROM route r;
END $$;

-- Adds what a host has done since its last call, and what the log has gained since any host's.
-- `counts` is a JSON array. Of more than `sample` new messages, that many are read, spread evenly.
CREATE OR REPLACE FUNCTION {schema}.record_traffic(counts json, sample integer) RETURNS void
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    newest bigint := (SELECT max(seq) FROM message);
    counted bigint := (SELECT counted_seq FROM traffic_mark WHERE counted_seq < newest FOR UPDATE SKIP LOCKED);
    stride float8 := greatest((newest - counted)::float8 / sample, 1);
    -- At random within each stride, or topics that take turns could keep step with it.
    picked bigint[] := ARRAY(
        SELECT counted + 1 + floor((nth + random()) * stride)::bigint
        FROM generate_series(0, CASE WHEN counted IS NOT NULL THEN least(newest - counted, sample) - 1 END) nth);
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true); -- figures are not worth a wait for the disk
    INSERT INTO traffic AS t
    SELECT route, date_bin('10 s', moment, '2000-01-01Z'),
        round(sum(taken)), sum(delivered), sum(failed), sum(dead), max(lag_seconds)
    FROM (
        SELECT route, now() AS moment, 0 AS taken, delivered, failed, dead, lag_seconds
        FROM json_to_recordset(counts) AS (route integer, delivered bigint, failed bigint, dead bigint, lag_seconds float8)
        UNION ALL
        SELECT abs(unnest(routes)), waiting_since(m), stride, 0, 0, 0, 0 FROM message m WHERE seq = ANY(picked)
    ) news WHERE moment > now() - interval '1 day'
    GROUP BY 2, 1 ORDER BY 2, 1 -- every host locks rows in this order
    ON CONFLICT (at, route) DO UPDATE SET taken = t.taken + excluded.taken,
        delivered = t.delivered + excluded.delivered, failed = t.failed + excluded.failed,
        dead = t.dead + excluded.dead, lag_seconds = greatest(t.lag_seconds, excluded.lag_seconds);
    UPDATE traffic_mark SET counted_seq = newest WHERE counted IS NOT NULL;

    PERFORM note_failing(counts);

    DELETE FROM traffic WHERE ctid = ANY(ARRAY(
        SELECT ctid FROM traffic WHERE at < now() - interval '1 day' ORDER BY at LIMIT 5000 FOR UPDATE SKIP LOCKED));
END $$;

-- A route is failing from the start of a failed attempt until it delivers a message, or owes none.
CREATE OR REPLACE FUNCTION {schema}.note_failing(counts json) RETURNS void LANGUAGE plpgsql {pinned} AS $$
BEGIN
    DELETE FROM route_failing WHERE route = ANY(ARRAY(
        SELECT route FROM route_failing f
        WHERE route IN (SELECT route FROM json_to_recordset(counts) AS (route integer, delivered bigint) WHERE delivered > 0)
            OR NOT EXISTS (SELECT FROM route r, runs_of(r.id, r.epoch) WHERE r.id = f.route AND due < held())
        FOR UPDATE SKIP LOCKED));
    INSERT INTO route_failing
    SELECT route, least(now(), coalesce((
        SELECT at + interval '10 s' FROM traffic
        WHERE traffic.route = news.route AND delivered > 0 AND at > began - interval '10 s' ORDER BY at DESC LIMIT 1
    ), began))
    FROM json_to_recordset(counts) AS news(route integer, delivered bigint, failed bigint, attempt_seconds float8),
        LATERAL (SELECT now() - make_interval(secs => coalesce(attempt_seconds, 0)) AS began) attempt
    WHERE failed > 0 AND delivered = 0 AND NOT EXISTS (SELECT FROM route_failing f WHERE f.route = news.route)
    ORDER BY route ON CONFLICT DO NOTHING;
END $$;

-- Keeps the newest `kept` exits of each cause. `marks` lists some messages in hand, as [route id, seq].
CREATE OR REPLACE FUNCTION {schema}.record_exit(
    its_host text, kept integer, who text, its_pid integer, its_cause text, its_detail text, started integer, marks json
) RETURNS void LANGUAGE plpgsql {pinned} AS $$
BEGIN
    INSERT INTO worker_exit (worker, host, pid, cause, detail, in_hand, first_in_hand)
    SELECT who, its_host, its_pid, its_cause, its_detail, started, coalesce(jsonb_agg(jsonb_build_object(
        'route', (SELECT name FROM route WHERE id = (mark ->> 0)::integer),
        'id', (SELECT id FROM message WHERE seq = (mark ->> 1)::bigint))), '[]')
    FROM json_array_elements(marks) mark ON CONFLICT DO NOTHING;
    DELETE FROM worker_exit WHERE worker = ANY(ARRAY(
        SELECT worker FROM worker_exit WHERE worker = ANY(ARRAY(
            SELECT worker FROM worker_exit WHERE cause = its_cause ORDER BY at DESC OFFSET kept))
        FOR UPDATE SKIP LOCKED));
END $$;
