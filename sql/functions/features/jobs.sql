-- A job is a message on a tracked route. These keep its record; `outcomes.sql` reads it.

-- The checkpoints of messages that are starting. A dead letter that was retried as a copy goes on from its own.
CREATE OR REPLACE FUNCTION {schema}.read_jobs(route_name text, seqs bigint[])
RETURNS TABLE (seq bigint, checkpoint json, saver bigint) LANGUAGE plpgsql STABLE {pinned} AS $$
DECLARE
    route_id integer := (SELECT id FROM route WHERE name = route_name);
BEGIN
    RETURN QUERY SELECT m.seq, last.* FROM message m, LATERAL (
        SELECT j.checkpoint, CASE WHEN j.seq = m.seq THEN j.saver END FROM job j
        WHERE j.message_id = m.id AND j.route = route_id AND j.seq <= m.seq AND (j.seq = m.seq OR m.is_copy AND EXISTS (
            SELECT FROM dropped d WHERE d.id = m.id AND d.route = route_id AND d.seq = j.seq AND d.how = 'retried'
            OFFSET 0))
            AND NOT (j.seq < m.seq AND EXISTS (
                SELECT FROM job done
                WHERE done.message_id = m.id AND done.route = route_id AND done.seq >= j.seq AND done.succeeded OFFSET 0))
        ORDER BY j.seq DESC LIMIT 1
    ) last WHERE m.seq = ANY(seqs);
END $$;

-- Returns 'saved', 'cancelled' or 'overtaken'. An attempt may save until another has saved after it began,
-- so a worker that was taken for dead cannot turn the checkpoint back.
CREATE OR REPLACE FUNCTION {schema}.save_job(
    route_name text, its_seq bigint, saver_before bigint, me bigint, new_checkpoint json, new_progress float8
) RETURNS text LANGUAGE plpgsql {pinned} AS $$
DECLARE
    route_id integer := (SELECT id FROM route WHERE name = route_name);
BEGIN
    IF is_cancelled(its_seq) THEN
        RETURN 'cancelled';
    END IF;
    INSERT INTO job (message_id, route, seq, key, saver, checkpoint, progress)
    SELECT id, route_id, seq, key, me,
        -- A copy's first record takes over the checkpoint that it began with.
        coalesce(new_checkpoint, (SELECT checkpoint FROM read_jobs(route_name, ARRAY[its_seq]) WHERE is_copy)), new_progress
    FROM message WHERE seq = its_seq AND fate(route_id, its_seq) IN ('running', 'waiting')
    ON CONFLICT (message_id, route, seq) DO UPDATE SET saver = me, updated_at = now(),
        checkpoint = coalesce(new_checkpoint, job.checkpoint), progress = coalesce(new_progress, job.progress)
    WHERE job.saver = me OR job.saver IS NOT DISTINCT FROM saver_before;
    RETURN CASE WHEN FOUND THEN 'saved' ELSE 'overtaken' END;
END $$;

-- `results` has a field for each seq: JSON, or nothing, or ! and the reason why the value was not kept.
-- The checkpoint stays, since a crash before the settle repeats the attempt.
CREATE OR REPLACE FUNCTION {schema}.record_successes(route_name text, seqs bigint[], results text) RETURNS void
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    route_id integer := (SELECT id FROM route WHERE name = route_name);
BEGIN
    INSERT INTO job (message_id, route, seq, key, succeeded, progress, value, error)
    SELECT m.id, route_id, given.seq, m.key, true, 1,
        CASE WHEN NOT result ^@ '!' THEN result::json END, CASE WHEN result ^@ '!' THEN substr(result, 2) END
    FROM unnest(seqs, string_to_array(results, E'\x01', '')) given(seq, result),
        LATERAL (SELECT id, key FROM message WHERE seq = given.seq OFFSET 0) m
    WHERE route_id IS NOT NULL
    ON CONFLICT (message_id, route, seq) DO UPDATE SET succeeded = true, progress = 1, updated_at = now(),
        value = coalesce(excluded.value, job.value), error = excluded.error;
END $$;

-- Looks at the next `step` records that are past their retention, and deletes those whose message has
-- ended, is no dead letter and was not retried as a copy. It moves the position on, to NULL at the end.
CREATE OR REPLACE FUNCTION {schema}.prune_jobs(
    keep_seconds float8, step integer, INOUT at_time timestamptz, INOUT at_seq bigint
) LANGUAGE plpgsql {pinned} AS $$
BEGIN
    WITH next AS (
        SELECT ctid AS place, updated_at, message_id, route, seq, succeeded FROM job
        WHERE (updated_at, seq) > (coalesce(at_time, '-infinity'), coalesce(at_seq, 0))
            AND updated_at < now() - make_interval(secs => least(keep_seconds, 1e10))
        ORDER BY updated_at, seq LIMIT step FOR UPDATE SKIP LOCKED
    ), pruned AS (
        DELETE FROM job WHERE ctid = ANY(ARRAY(
            SELECT place FROM next WHERE CASE WHEN succeeded THEN true ELSE
                (fate(route, seq) IN ('waiting', 'running')) IS NOT TRUE
                AND NOT EXISTS (SELECT FROM dead_letter d WHERE d.route = next.route AND d.seq = next.seq OFFSET 0)
                AND NOT EXISTS (
                    SELECT FROM dropped d
                    WHERE d.id = next.message_id AND d.route = next.route AND d.seq = next.seq AND d.how = 'retried' OFFSET 0)
            END))
    )
    SELECT updated_at, seq INTO at_time, at_seq FROM next ORDER BY updated_at, seq OFFSET step - 1;
END $$;

-- A key's job records, and the messages with that key that wait for a group. Returns how many.
CREATE OR REPLACE FUNCTION {schema}.erase_jobs(its_key text) RETURNS bigint LANGUAGE plpgsql {scanning} AS $$
DECLARE
    records bigint;
BEGIN
    DELETE FROM job WHERE key = its_key;
    GET DIAGNOSTICS records = ROW_COUNT;
    RETURN records + drop_thens(ARRAY(SELECT watch FROM message_group WHERE key = its_key));
END $$;
