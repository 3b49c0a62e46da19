-- Intake moves outbox rows to the log and records what each route now owes. There is no cursor:
-- a late commit is a row that is still in the outbox.
--
-- The functions here that have no settings run under those of `intake`, since making them afresh for
-- each call would show in a message's latency.

-- The next rows in the order they were enqueued. A delayed message counts as enqueued when it came due.
CREATE OR REPLACE FUNCTION {schema}.next_rows(wanted integer) RETURNS tid[] LANGUAGE plpgsql SET enable_sort = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
BEGIN
    -- One statement, so that both kinds are read in one snapshot.
    RETURN (
        WITH ready AS NOT MATERIALIZED (SELECT * FROM ready_rows() LIMIT wanted),
            come_due AS (SELECT place, position, deliver_at FROM due_rows(moment) LIMIT wanted)
        SELECT CASE WHEN NOT EXISTS (SELECT FROM come_due) THEN ARRAY(SELECT place FROM ready) ELSE ARRAY(
            SELECT place FROM (
                -- The running maximum keeps these in order even if the clock stepped back.
                SELECT place, position, max(created_at) OVER (ORDER BY position) AS enqueued FROM ready
                UNION ALL
                SELECT place, position, deliver_at FROM come_due
            ) both_kinds ORDER BY enqueued, position LIMIT wanted
        ) END);
END $$;

-- As `next_rows`, for when others have some rows locked. Such a row holds back the later rows of its key,
-- and no others. The rows returned are locked. Locked rows are only ever scanned, so very many cost little.
CREATE OR REPLACE FUNCTION {schema}.next_unblocked_rows(wanted integer, OUT places tid[], OUT more boolean)
LANGUAGE plpgsql SET enable_sort = off AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    reach bigint := wanted;
    blocked_keys text[] := '{}';
BEGIN
    LOOP
        WITH ready AS (
            SELECT o.ctid AS place, position, created_at AS at, key FROM outbox o
            WHERE is_prompt(deliver_at, created_at) AND position >= (SELECT ready FROM floors())
                AND (key IN (SELECT unnest(blocked_keys))) IS NOT TRUE
            ORDER BY position LIMIT reach FOR UPDATE SKIP LOCKED
        ), come_due AS (
            SELECT o.ctid AS place, position, deliver_at AS at, key FROM outbox o
            WHERE is_delayed(deliver_at, created_at) AND deliver_at BETWEEN (SELECT delayed FROM floors()) AND moment
                AND (key IN (SELECT unnest(blocked_keys))) IS NOT TRUE
            ORDER BY deliver_at, position LIMIT reach FOR UPDATE SKIP LOCKED
        ), mine AS (
            SELECT place, key FROM ready UNION ALL SELECT place, key FROM come_due
        ), seen AS (
            -- Where the limit stopped a scan, nothing is known about what comes after.
            SELECT (SELECT max(position) FROM ready HAVING count(*) = reach) AS ready_upto,
                (SELECT max(at) FROM come_due HAVING count(*) = reach) AS due_upto,
                (SELECT place FROM come_due OFFSET reach - 1) AS last_due
        ), lined_up AS (
            SELECT *, row_number() OVER (ORDER BY enqueued, position, is_mine) AS n FROM (
                SELECT place, position, key, is_mine, max(at) OVER (ORDER BY position) AS enqueued FROM (
                    SELECT *, true AS is_mine FROM ready
                    UNION ALL
                    SELECT place, position, created_at, key, false FROM ready_rows()
                    WHERE position <= coalesce((SELECT ready_upto FROM seen), 9223372036854775807)
                        AND (key IN (SELECT key FROM mine) AND place NOT IN (SELECT place FROM mine)) IS TRUE
                ) prompt
                UNION ALL
                SELECT place, position, key, true, at FROM come_due
                UNION ALL
                SELECT place, position, key, false, deliver_at FROM due_rows(coalesce((SELECT due_upto FROM seen), moment))
                WHERE (key IN (SELECT key FROM mine) AND place NOT IN (SELECT place FROM mine)) IS TRUE
            ) both_kinds
        ), judged AS (
            SELECT place, key, n, key IS NULL OR bool_and(is_mine) OVER (PARTITION BY key COLLATE "C" ORDER BY n) AS is_free
            FROM lined_up WHERE n <= ALL(SELECT n FROM lined_up, seen WHERE position = ready_upto OR place = last_due)
        )
        SELECT ARRAY(SELECT place FROM judged WHERE is_free ORDER BY n LIMIT wanted),
            ready_upto IS NOT NULL OR due_upto IS NOT NULL OR (SELECT count(*) > wanted FROM judged WHERE is_free),
            blocked_keys || ARRAY(SELECT DISTINCT key COLLATE "C" FROM judged WHERE NOT is_free)
        INTO places, more, blocked_keys FROM seen;
        EXIT WHEN places <> '{}' OR NOT more;
        reach := reach * 4;
    END LOOP;
END $$;

-- A dedupe key holds within one topic and tenant. The lengths keep the three parts apart.
CREATE OR REPLACE FUNCTION {schema}.scoped_dedupe_key(topic text, tenant text, dedupe_key text) RETURNS text
LANGUAGE sql IMMUTABLE
RETURN (length(topic)::text || ' ' || length(tenant)::text || ' ' || topic || tenant || dedupe_key) COLLATE "C";

-- Drops those of the locked rows whose dedupe key was seen within the window.
CREATE OR REPLACE FUNCTION {schema}.drop_duplicates(places tid[], window_seconds float8) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    since timestamptz := now() - make_interval(secs => least(window_seconds, 1e10));
    any_unscoped boolean := (SELECT id IS NULL FROM dedupe WHERE taken_at >= since ORDER BY taken_at LIMIT 1);
    repeats tid[];
BEGIN
    WITH keyed AS (
        SELECT place, n, id, scoped_dedupe_key(topic, tenant_in(headers), dedupe_key) AS scoped,
            any_unscoped AND EXISTS (
                SELECT FROM dedupe d WHERE d.key = dedupe_key AND d.id IS NULL AND d.taken_at + '0' >= since OFFSET 0) AS was_seen
        FROM unnest(places) WITH ORDINALITY picked(place, n) JOIN outbox ON outbox.ctid = place
        WHERE dedupe_key IS NOT NULL
    ), firsts AS (
        SELECT *, (SELECT taken_at FROM dedupe WHERE key = scoped) AS seen_at
        FROM (SELECT DISTINCT ON (scoped) n, id, scoped FROM keyed WHERE was_seen IS NOT TRUE ORDER BY scoped, n) each
    ), added AS (
        -- Only intake adds keys, so these are spared the cost of ON CONFLICT.
        INSERT INTO dedupe (key, taken_at, id) SELECT scoped, now(), id FROM firsts WHERE seen_at IS NULL
    ), renewed AS (
        INSERT INTO dedupe (key, taken_at, id) SELECT scoped, now(), id FROM firsts WHERE seen_at < since
        ON CONFLICT (key) DO UPDATE SET taken_at = now(), id = excluded.id
    ), fresh AS NOT MATERIALIZED (
        SELECT n FROM firsts WHERE (seen_at >= since) IS NOT TRUE
    )
    SELECT ARRAY(SELECT place FROM keyed WHERE n NOT IN (SELECT n FROM fresh))
    INTO repeats WHERE (SELECT count(*) FROM fresh) < (SELECT count(*) FROM keyed);
    IF repeats IS NOT NULL THEN
        PERFORM drop_rows(repeats, 'duplicate');
    END IF;
END $$;

-- Whether the intake lock came free in time. Idle workers line up for it, so that in a backlog the next
-- intake starts the moment that the last one commits.
CREATE OR REPLACE FUNCTION {schema}.await_intake() RETURNS boolean LANGUAGE plpgsql SET lock_timeout = '200ms' AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(lock_key('intake'));
    RETURN true;
EXCEPTION WHEN lock_not_available THEN
    RETURN false;
END $$;

-- Takes in up to `wanted` rows. `more` says that another intake would probably find some. `taken` is NULL
-- if another is under way, for which a `patient` caller first waits a little.
CREATE OR REPLACE FUNCTION {schema}.intake(
    wanted integer, dedupe_seconds float8, patient boolean DEFAULT false, OUT taken integer, OUT more boolean
) LANGUAGE plpgsql {pinned} SET lock_timeout = '500ms' AS $$
DECLARE
    byte_limit CONSTANT bigint := 8e6;
    is_behind boolean;
    places tid[];
    batch record;
BEGIN
    more := false;
    -- One at a time, so the log has no gap that fills later. Whoever has the lock comes back for the rest.
    IF NOT pg_try_advisory_xact_lock(lock_key('intake')) AND NOT (patient AND await_intake()) THEN
        RETURN;
    END IF;
    LOCK outbox IN ROW EXCLUSIVE MODE NOWAIT; -- the caller has claims to make
    taken := 0;
    is_behind := EXISTS (SELECT FROM route WHERE caught_up_to IS NOT NULL);

    places := next_rows(wanted);
    more := cardinality(places) = wanted;
    WHILE places <> '{}' LOOP
        SELECT count(*) AS locked, array_agg(DISTINCT topic COLLATE "C") AS topics, count(key) AS with_key,
            sum(stored) AS bytes, bool_or(has_dedupe) AS any_dedupe, bool_or(has_debounce) AS any_debounce,
            bool_or(has_turn) AS any_turns, bool_or(has_watch) AS any_watch
        INTO batch FROM (
            -- Narrow, since each row is copied on its way through the lock.
            SELECT topic, key, coalesce(pg_column_size(payload), pg_column_size(payload_bytes)) AS stored,
                dedupe_key IS NOT NULL AS has_dedupe, debounce IS NOT NULL AS has_debounce,
                may_need_ticket(priority, headers) AS has_turn, watch IS NOT NULL AS has_watch
            FROM outbox WHERE ctid = ANY(places) FOR UPDATE SKIP LOCKED
        ) mine;
        EXIT WHEN batch.locked = cardinality(places);
        SELECT * INTO places, more FROM next_unblocked_rows(wanted);
    END LOOP;
    more := more OR is_behind;
    IF places = '{}' THEN
        PERFORM log_at_once(catch_up(wanted)) WHERE is_behind;
        RETURN;
    END IF;

    LOCK message, run IN ROW EXCLUSIVE MODE; -- before reading them, as a claim does
    IF batch.bytes > byte_limit THEN
        more := true;
        places := ARRAY(
            SELECT place FROM (
                SELECT place, n, sum(coalesce(pg_column_size(payload), pg_column_size(payload_bytes), 0))
                    OVER (ORDER BY n) AS total
                FROM unnest(places) WITH ORDINALITY picked(place, n) JOIN outbox ON outbox.ctid = place
            ) sized WHERE total <= byte_limit OR n = 1 ORDER BY n);
    END IF;
    taken := cardinality(places);
    IF batch.any_debounce THEN
        PERFORM drop_superseded(places);
    END IF;
    IF batch.any_dedupe THEN
        PERFORM drop_duplicates(places, dedupe_seconds);
    END IF;
    IF is_behind THEN -- together, or runs would be locked in another order than a settle's
        PERFORM log_at_once(catch_up(wanted) || places);
    ELSE
        PERFORM append(places, batch.topics, batch.with_key, batch.any_turns IS TRUE, batch.any_watch);
    END IF;
END $$;
