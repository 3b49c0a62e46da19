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
    PERFORM lock_for_operator();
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
            WHERE retry AND NOT has_receipt(letter.route, letter.seq);
        ELSIF retry THEN
            UPDATE run SET due = clock_timestamp(), attempts = 0, crashes = 0, suspicion = 0, error = NULL
            WHERE route = held.route AND lane = held.lane;
        ELSE
            PERFORM skip_first(held);
        END IF;
        IF held.lane IS NULL OR NOT retry THEN
            PERFORM withdraw(letter.route, ARRAY[letter.seq]);
        END IF;
    END LOOP;
    RETURN resolved;
END $$;
-- needs: core/routes

-- The dead letters that pass a filter, of which any part may be NULL. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.dead_matching(
    ids uuid[], route_id integer, topic_likes text[], topic_regexes text[], its_key text, error_part text,
    since timestamptz, until timestamptz
) RETURNS SETOF {schema}.dead_letter LANGUAGE sql STABLE AS $$
    SELECT * FROM {schema}.dead_letter d
    WHERE ($1 IS NULL OR d.id = ANY($1)) AND ($2 IS NULL OR d.route = $2)
        AND ($3 IS NULL OR {schema}.matches(d.topic, $3, $4)) AND ($5 IS NULL OR d.key = $5)
        AND ($6 IS NULL OR strpos(lower(d.error), lower($6)) > 0)
        AND ($7 IS NULL OR d.died_at >= $7) AND ($8 IS NULL OR d.died_at <= $8)
$$;
