-- What workers call, and what their parent calls for them. The logic is in ../functions/core.

-- name: join
SELECT * FROM {schema}.join_relay($1, $2, $3, $4, $5, $6::jsonb, $7::bigint[]);

-- name: exchange
CALL {schema}.exchange(
    $1, $2, $3, $4, $5, $6, $7::integer[], $8::integer[], $9::integer[], $10::bigint[], $11, $12, $13,
    NULL, NULL, NULL, NULL, NULL);

-- name: large_payloads
-- A row for each id, in their order. Written so that no statistics can talk the planner out of the index.
SELECT payload, payload_bytes FROM unnest($1::uuid[]) wanted LEFT JOIN LATERAL (
    SELECT payload, payload_bytes FROM {schema}.large_payload WHERE id = wanted OFFSET 0) found ON true;

-- name: settle
SELECT {schema}.settle(
    $1, $2, $3::integer[], $4::bigint[], $5::bigint[], $6::bigint[], $7::integer[], $8::integer[], $9::json);

-- name: next_suspects
SELECT * FROM {schema}.next_suspects($1::integer[]);
