-- Settling records what a worker has done with the runs that it holds.
--
-- The arrays describe one run each. Its messages up to `through`, `done` of them, have left it; the
-- worker keeps `kept` more, or hands the run back. `outcomes` is a JSON array of the messages that
-- were not simply acknowledged. One from a range becomes a run of its own; one from a key is that
-- run's new first message.
--
-- A run that does not carry the token named for it is left alone, and a kept run gets `stamp` as its
-- new token, so a repeated or stale settle does nothing. Returns whether more may now be claimed.
CREATE OR REPLACE FUNCTION {schema}.settle(
    me text, stamp bigint, route_ids integer[], lanes bigint[], tokens bigint[],
    throughs bigint[], dones integer[], kepts integer[], outcomes json
) RETURNS boolean LANGUAGE plpgsql {pinned} AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    tick CONSTANT interval := '1 microsecond'; -- keeps runs that are due together in order
    finished tid[];
    unfinished tid[];
    unfinished_nths bigint[];
    owned bigint[];
    their_epochs integer[];
    any_counted boolean;
    -- Epochs only rise, so these stay true as lower bounds.
    epochs jsonb := (SELECT jsonb_object_agg(id, epoch) FROM route);
    epoch_by_nth jsonb;
    its_run run;
BEGIN
    SELECT array_agg(place) FILTER (WHERE through >= last_seq), array_agg(place) FILTER (WHERE through < last_seq),
        array_agg(nth) FILTER (WHERE through < last_seq), array_agg(nth), array_agg(epoch), bool_or(counted)
    INTO finished, unfinished, unfinished_nths, owned, their_epochs, any_counted
    FROM (
        SELECT * FROM unnest(route_ids, lanes, tokens, throughs) WITH ORDINALITY s(route, lane, token, through, nth)
        ORDER BY route, lane -- whoever waits for runs locks them in this order
    ) s, LATERAL (
        SELECT ctid AS place, last_seq, epoch, counted FROM run
        WHERE route = s.route AND lane = s.lane AND epoch >= (epochs -> s.route::text)::integer
            AND worker = me AND token = s.token FOR UPDATE
    ) mine;

    -- A later statement, to see the messages of any intake that the locks waited for.
    IF unfinished IS NOT NULL THEN
        WITH moved AS (
            UPDATE run SET
                first_seq = coalesce((
                    SELECT seq FROM messages_of(route, lane, greatest(throughs[nth] + 1, first_seq), last_seq) LIMIT 1
                ), last_seq + 1),
                size = greatest(size - dones[nth], 1),
                claimed = kepts[nth],
                counted = counted AND kepts[nth] > 0,
                worker = CASE WHEN kepts[nth] > 0 THEN me END,
                token = CASE WHEN kepts[nth] > 0 THEN stamp END,
                -- A key that has had its turn goes to the back of the line. Until then no index changes.
                due = CASE WHEN lane < 0 AND dones[nth] > 0 AND kepts[nth] = 0
                    THEN moment - (cardinality(lanes) - nth) * tick ELSE due END,
                attempts = CASE WHEN dones[nth] = 0 THEN attempts ELSE 0 END,
                crashes = CASE WHEN dones[nth] = 0 THEN crashes ELSE 0 END,
                suspicion = CASE WHEN dones[nth] = 0 THEN suspicion ELSE 0 END,
                error = CASE WHEN dones[nth] = 0 THEN error END
            FROM unnest(unfinished, unfinished_nths) s(place, nth) WHERE run.ctid = place
            RETURNING run.ctid AS place, first_seq > last_seq AS is_empty
        )
        SELECT finished || array_agg(place) INTO finished FROM moved WHERE is_empty;
    END IF;

    DELETE FROM run WHERE ctid = ANY(finished);
    IF outcomes IS NULL THEN
        RETURN unfinished IS NOT NULL OR any_counted;
    END IF;

    epoch_by_nth := (SELECT jsonb_object_agg(nth, epoch) FROM unnest(owned, their_epochs) s(nth, epoch));
    FOR its_run IN
        WITH told AS (
            SELECT *, row_number() OVER (ORDER BY seq DESC) AS later,
                route_ids[nth] AS route, CASE WHEN lanes[nth] < 0 THEN lanes[nth] ELSE seq END AS lane
            FROM json_to_recordset(outcomes) AS (
                nth integer, seq bigint, running boolean, dead boolean, delay float8,
                attempts integer, crashes smallint, suspicion smallint, error text),
                LATERAL (SELECT (epoch_by_nth -> nth::text)::integer AS epoch) parent
            WHERE epoch IS NOT NULL
        ), stored AS (
            INSERT INTO run (route, lane, epoch, first_seq, last_seq, size, due, worker, token, claimed, counted,
                attempts, crashes, suspicion, error)
            SELECT route, lane, epoch, seq, seq, 1,
                CASE WHEN dead THEN 'infinity' ELSE moment + make_interval(secs => delay) - later * tick END,
                CASE WHEN running THEN me END, CASE WHEN running THEN stamp END, running::integer,
                running AND any_counted,
                attempts, crashes, suspicion, error
            FROM told
            ON CONFLICT (route, lane, epoch) DO UPDATE SET due = excluded.due, attempts = excluded.attempts,
                crashes = excluded.crashes, suspicion = excluded.suspicion, error = coalesce(excluded.error, run.error)
            RETURNING *
        )
        SELECT * FROM stored WHERE due = 'infinity'
    LOOP
        PERFORM bury(its_run);
    END LOOP;
    RETURN true;
END $$;
