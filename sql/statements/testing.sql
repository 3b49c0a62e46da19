-- For relay.testing. A retry must not come due just because a test is slow, so its run is parked in
-- the year 5000, plus the time that it has left.

-- name: testing_now
SELECT clock_timestamp();

-- name: testing_park_retries
-- $1 is when the attempts began.
UPDATE {schema}.run SET due = timestamptz '5000-01-01Z' + greatest(due - clock_timestamp(), '1 microsecond')
WHERE (error IS NOT NULL OR due > clock_timestamp()) AND worker IS NULL AND due BETWEEN $1::timestamptz AND '4000-01-01Z';

-- name: testing_sweep
SELECT {schema}.sweep_unwanted(1000);

-- name: testing_empty
TRUNCATE {schema}.outbox, {schema}.message, {schema}.run, {schema}.ticket, {schema}.dead_letter, {schema}.dedupe,
    {schema}.cancellation, {schema}.dropped, {schema}.attempt, {schema}.watched, {schema}.message_group, {schema}.job,
    {schema}.receipt, {schema}.schedule, {schema}.large_payload, {schema}.payload_share, {schema}.dropped_payload,
    {schema}.fan_out_progress;

-- name: testing_advance
WITH retries AS (
    UPDATE {schema}.run SET expires_at = expires_at - $1::interval, due = CASE
        WHEN due <= '4000-01-01Z' OR due = 'infinity' THEN due
        WHEN due - $1::interval > '5000-01-01Z' THEN due - $1::interval ELSE now() END
    WHERE due > '4000-01-01Z' OR expires_at IS NOT NULL
), waiting AS (
    UPDATE {schema}.outbox SET created_at = created_at - $1::interval, deliver_at = deliver_at - $1::interval,
        expires_at = expires_at - $1::interval
), logged AS (
    UPDATE {schema}.message SET created_at = created_at - $1::interval, taken_at = taken_at - $1::interval,
        expires_at = expires_at - $1::interval
)
UPDATE {schema}.dedupe SET taken_at = taken_at - $1::interval;

-- name: testing_enqueued
-- The columns are the arguments of `relay.Message`.
SELECT topic, coalesce(convert_to(its_json::text, 'UTF8'), its_bytes), key, headers::text, its_json IS NULL,
    id::text, seq, date_part('epoch', created_at), 1, coalesce(priority, 0), date_part('epoch', expires_at)
FROM (
    SELECT seq, created_at, 0 AS position, id, topic, key, headers, payload, payload_bytes, payload_id, priority, expires_at
    FROM {schema}.message WHERE NOT is_copy
    UNION ALL
    SELECT 0, created_at, position, id, topic, key, headers, payload, payload_bytes, payload_id, priority, expires_at
    FROM {schema}.outbox WHERE only_route IS NULL
) everything, {schema}.payload_of(payload, payload_id) its_json, {schema}.bytes_of(payload_bytes, payload_id) its_bytes
ORDER BY created_at, position, seq;

-- name: testing_dead_letters
SELECT r.name, error, topic, coalesce(convert_to(payload::text, 'UTF8'), payload_bytes), key, headers::text,
    payload IS NULL, d.id::text, seq, date_part('epoch', created_at), attempts
FROM {schema}.dead_letter d JOIN {schema}.route r ON r.id = d.route ORDER BY seq, r.name;
