-- What relay/admin/dead.py asks. $1 to $10 are a filter, as `dead_matching` takes it.

-- name: dead_count
SELECT count(*) FROM {schema}.dead_matching($1, $2, $3, $4, $5, $6, $7, $8, $9, $10);

-- name: dead_missing
SELECT id FROM unnest($1::uuid[]) asked(id) WHERE NOT EXISTS (SELECT FROM {schema}.dead_letter d WHERE d.id = asked.id);

-- name: dead_page
-- In the order in which a retry sends them.
SELECT d.route AS route_id, seq, d.id, (SELECT name FROM {schema}.route r WHERE r.id = d.route) AS route,
    topic, headers ->> 'task' AS task, key, {schema}.message_key(key, headers),
    {schema}.endpoint_on(d.route, key, headers) AS endpoint, attempts, error, fingerprint AS place,
    {schema}.dead_group(fingerprint, error) AS fingerprint, held_lane IS NOT NULL AS holds_key, died_at, created_at
FROM {schema}.dead_matching($1, $2, $3, $4, $5, $6, $7, $8, $9, $10) d
WHERE (d.route, seq) > ($11::integer, $12::bigint) ORDER BY d.route, seq LIMIT $13;

-- name: dead_contents
-- As many of these as fit in one reply, and at least one.
SELECT nth, headers, payload::text, payload_bytes, failures FROM (
    SELECT nth, failures, headers, payload, payload_bytes, sum(size) OVER (ORDER BY nth) - size AS bytes_before
    FROM unnest($1::integer[], $2::bigint[]) WITH ORDINALITY asked(route, seq, nth)
        JOIN {schema}.dead_letter USING (route, seq),
        LATERAL (SELECT coalesce(octet_length(payload::text), octet_length(payload_bytes)) AS size) weighed
) sized WHERE bytes_before < 16e6 ORDER BY nth;

-- name: dead_groups
SELECT (SELECT name FROM {schema}.route r WHERE r.id = route) AS route, {schema}.dead_group(place, sample) AS fingerprint,
    min(place) AS place, CASE WHEN min(first_task) = max(last_task) THEN min(first_task) END AS task,
    min(sample COLLATE "C") AS error, sum(letters)::bigint AS count, min(first_at) AS first_at, max(last_at) AS last_at
FROM (
    SELECT route, fingerprint AS place, min(error COLLATE "C") AS sample, count(*) AS letters,
        min(coalesce(headers ->> 'task', '')) AS first_task, max(headers ->> 'task') AS last_task,
        min(died_at) AS first_at, max(died_at) AS last_at
    FROM {schema}.dead_matching($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)
    GROUP BY route, fingerprint, CASE WHEN fingerprint IS NULL THEN error END
) alike
GROUP BY alike.route, 2 ORDER BY count DESC, 1, 2 OFFSET $11 LIMIT $12;

-- name: dead_resolve
SELECT {schema}.resolve_dead($1, $2, $3);
