-- Retries or discards dead letters, and returns how many there were.
--
-- One that holds its key is still the first message of its run. Any other is retried as a copy,
-- with the same id, for its route alone: a run is never rewound.
CREATE OR REPLACE FUNCTION {schema}.resolve_dead(route_ids integer[], seqs bigint[], retry boolean) RETURNS integer
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    chosen record;
    letter dead_letter;
    held run;
    resolved integer := 0;
BEGIN
    FOR chosen IN
        SELECT d.* FROM unnest(route_ids, seqs) asked(route, seq), LATERAL (
            SELECT route, seq, held_lane FROM dead_letter WHERE route = asked.route AND seq = asked.seq OFFSET 0
        ) d ORDER BY d.route, d.held_lane, d.seq
    LOOP
        SELECT * INTO held FROM run WHERE route = chosen.route AND lane = chosen.held_lane FOR UPDATE;
        DELETE FROM dead_letter WHERE route = chosen.route AND seq = chosen.seq RETURNING * INTO letter;
        CONTINUE WHEN NOT FOUND;
        resolved := resolved + 1;
        IF held.lane IS NULL THEN
            INSERT INTO outbox (created_at, id, only_route, topic, key, headers, payload, payload_bytes)
            SELECT letter.created_at, letter.id, letter.route, letter.topic, letter.key, letter.headers,
                letter.payload, letter.payload_bytes
            WHERE retry;
        ELSIF retry THEN
            UPDATE run SET due = clock_timestamp(), attempts = 0, crashes = 0, suspicion = 0, error = NULL
            WHERE route = held.route AND lane = held.lane;
        ELSE
            PERFORM skip_first(held);
        END IF;
    END LOOP;
    RETURN resolved;
END $$;
