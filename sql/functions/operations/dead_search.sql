-- Choosing and describing dead letters.
-- needs: core/routes features/endpoints

-- Names a group of letters: those with one type and place of error. Where the place is not known, errors
-- that differ only in ids and long numbers are one error. A status code has three digits.
CREATE OR REPLACE FUNCTION {schema}.dead_group(place text, error text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN to_hex(hashtextextended(
    coalesce(place, regexp_replace(left(error, 200), '[0-9a-fA-F]{8}[0-9a-fA-F-]*|\d{4,}', '', 'g')) COLLATE "C", 0));

-- The key that the producer gave. An endpoint's copy has a key of the relay's.
CREATE OR REPLACE FUNCTION {schema}.message_key(key text, headers jsonb) RETURNS text LANGUAGE sql IMMUTABLE
RETURN coalesce({schema}.original_key(key, headers), key);

-- The endpoint that a message is for on a route, if it is a route to customers.
CREATE OR REPLACE FUNCTION {schema}.endpoint_on(route_id integer, key text, headers jsonb) RETURNS uuid LANGUAGE sql STABLE
RETURN (SELECT {schema}.endpoint_of(key, headers) FROM {schema}.route WHERE id = route_id AND {schema}.is_delivery_route(name));

-- The dead letters that pass a filter, of which any part may be NULL. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.dead_matching(
    ids uuid[], route_id integer, topic_likes text[], topic_regexes text[], its_key text, error_part text,
    since timestamptz, until timestamptz, its_group text, its_seq bigint
) RETURNS SETOF {schema}.dead_letter LANGUAGE sql STABLE AS $$
    SELECT * FROM {schema}.dead_letter d
    WHERE ($1 IS NULL OR d.id = ANY($1)) AND ($2 IS NULL OR d.route = $2)
        AND ($3 IS NULL OR {schema}.matches(d.topic, $3, $4) OR {schema}.matches(d.headers ->> 'task', $3, $4))
        AND ($5 IS NULL OR $5 IN (d.key, {schema}.original_key(d.key, d.headers)))
        AND ($6 IS NULL OR strpos(lower(d.error), lower($6)) > 0)
        AND ($7 IS NULL OR d.died_at >= $7) AND ($8 IS NULL OR d.died_at <= $8)
        AND ($9 IS NULL OR {schema}.dead_group(d.fingerprint, d.error) = $9) AND ($10 IS NULL OR d.seq = $10)
$$;
