-- Retries or discards dead letters, and returns how many there were.
--
-- One that holds its key is still the first message of its run. Any other is retried as a copy,
-- with the same id, for its route alone: a run is never rewound.
CREATE OR REPLACE FUNCTION {schema}.resolve_dead(route_ids integer[], seqs bigint[], retry boolean) RETURNS integer
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    chosen record;
    letter dead_letter;
    its_run run;
    how text := CASE WHEN retry THEN 'retried' ELSE 'discarded' END;
    records dropped[];
    resolved integer := 0;
BEGIN
    PERFORM lock_for_operator();
    FOR chosen IN
        SELECT d.* FROM unnest(route_ids, seqs) asked(route, seq), LATERAL (
            SELECT route, seq, held_lane FROM dead_letter WHERE route = asked.route AND seq = asked.seq OFFSET 0
        ) d ORDER BY d.route, d.held_lane, d.seq
    LOOP
        SELECT * INTO its_run FROM run WHERE route = chosen.route AND lane = chosen.held_lane FOR UPDATE;
        DELETE FROM dead_letter WHERE route = chosen.route AND seq = chosen.seq RETURNING * INTO letter;
        CONTINUE WHEN NOT FOUND;
        resolved := resolved + 1;
        IF its_run.lane IS NULL THEN
            INSERT INTO outbox (only_route, lane, expires_at, {content})
            SELECT route, lane, expires_at, {content} FROM (SELECT letter.*) whole
            WHERE retry AND NOT has_receipt(letter.route, letter.seq);
        ELSIF retry THEN
            UPDATE run SET due = clock_timestamp(), attempts = 0, crashes = 0, suspicion = 0, error = NULL,
                expires_at = least(expires_at, letter.expires_at)
            WHERE route = its_run.route AND lane = its_run.lane;
        ELSE
            PERFORM skip_first(its_run);
        END IF;
        IF its_run.lane IS NULL OR NOT retry THEN
            PERFORM withdraw(letter.route, ARRAY[letter.seq], how);
            -- From the letter, since the log may no longer have the message.
            records := records || as_dropped(letter.id, letter.topic, letter.route, letter.seq, how);
        END IF;
    END LOOP;
    PERFORM record_drops(records);
    RETURN resolved;
END $$;
