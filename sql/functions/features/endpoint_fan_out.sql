-- Fanning messages out to the endpoints that want them.
--
-- Copies cost far less to claim and settle when each endpoint has many in a row. So messages go in *blocks*,
-- and a block goes to a few endpoints at a time, which keeps the intake lock brief. `fan_out_progress` says how
-- far a message has got, and a receipt that it is done. So a crash or a lost reply makes no second copy.

-- An endpoint's copies change their keys only when it is owed none, or a key's next message could overtake.
CREATE OR REPLACE FUNCTION {schema}.change_endpoints_order(route_name text, seqs bigint[]) RETURNS void
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    delivery integer := delivery_route(route_name);
    idle uuid[] := ARRAY(
        SELECT id FROM endpoint e WHERE route = route_name AND serial <> has_one_key
            AND coalesce(tenant, '') = ANY(ARRAY(SELECT DISTINCT tenant_of(headers) FROM message WHERE seq = ANY(seqs)))
            AND NOT EXISTS (SELECT FROM endpoint_runs(delivery, e.id) OFFSET 0)
        FOR NO KEY UPDATE SKIP LOCKED);
BEGIN
    IF idle <> '{}' THEN
        UPDATE endpoint SET has_one_key = serial WHERE id = ANY(ARRAY(
            SELECT unnest(idle) EXCEPT SELECT endpoint_of(key, NULL) FROM ready_rows() WHERE only_route = delivery));
    END IF;
END $$;

-- One step, of about `step` copies, for the first block of the messages. `done` of them are now complete, and
-- that is 0 while the block needs further steps. `untenanted` lists the topics of those that named no tenant
-- and so reached nobody.
CREATE OR REPLACE FUNCTION {schema}.fan_out(
    route_name text, seqs bigint[], ids uuid[], step integer, OUT done integer, OUT untenanted text[]
) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    most_in_a_block CONSTANT integer := 8 * step;
    fanning integer := required_route(route_name);
    after_endpoint uuid;
    got record;
BEGIN
    PERFORM commit_durably(); -- the worker settles these messages on another connection
    -- Before the intake lock, or every route's intake could wait for them. And before any read, as in `claim`.
    LOCK endpoint, endpoint_missed, fan_out_progress, receipt, outbox, message, run, large_payload, payload_share
        IN ROW EXCLUSIVE MODE;
    PERFORM pg_advisory_xact_lock(lock_key('intake'));
    IF EXISTS (SELECT FROM endpoint WHERE route = route_name AND serial <> has_one_key) THEN
        PERFORM change_endpoints_order(route_name, seqs);
    END IF;
    -- A block's messages have all got equally far.
    after_endpoint := (SELECT at_endpoint FROM fan_out_progress WHERE route = fanning AND seq = seqs[1]);
    seqs := seqs[:coalesce((
        SELECT n - 1 FROM unnest(seqs) WITH ORDINALITY given(seq, n) WHERE after_endpoint IS DISTINCT FROM (
            SELECT at_endpoint FROM fan_out_progress WHERE route = fanning AND seq = given.seq) LIMIT 1), cardinality(seqs))];

    WITH wanted AS MATERIALIZED (
        SELECT n, seq, CASE WHEN e.id IS NULL AND coalesce(tenant, '') = '' THEN topic END AS unheard, e.*
        FROM unnest(seqs) WITH ORDINALITY given(seq, n) CROSS JOIN LATERAL (
            -- As in `take_receipts`, the message must be the one that the worker means, and still be owed.
            SELECT topic, tenant_of(headers) AS tenant FROM message
            WHERE seq = given.seq AND ids[n] = (SELECT * FROM owed_id(fanning, given.seq) LIMIT 1)
                AND NOT EXISTS (SELECT FROM receipt WHERE route = fanning AND seq = given.seq OFFSET 0) OFFSET 0
        ) m LEFT JOIN LATERAL (
            SELECT id, has_one_key, is_behind FROM endpoint
            WHERE route = route_name AND coalesce(endpoint.tenant, '') = m.tenant COLLATE "C"
                AND id >= coalesce(after_endpoint, '00000000-0000-0000-0000-000000000000')
                AND id IS DISTINCT FROM after_endpoint AND matches(m.topic, likes, regexes)
            ORDER BY id OFFSET 0
        ) e ON true LIMIT most_in_a_block + 1
    ), block AS (
        -- A message that the limit cut short waits for the next block, unless it fills this one.
        SELECT CASE WHEN count(*) > most_in_a_block THEN greatest(max(n) - 1, min(n)) ELSE cardinality(seqs) END AS size
        FROM wanted
    ), pairs AS NOT MATERIALIZED (
        SELECT * FROM wanted WHERE n <= (SELECT size FROM block)
    ), last AS (
        SELECT id FROM pairs WHERE id IS NOT NULL ORDER BY id OFFSET step - 1 LIMIT 1
    )
    SELECT (SELECT size FROM block) AS size, array_agg(DISTINCT seq) AS seqs,
        CASE WHEN bool_or(is_later) THEN (SELECT id FROM last) END AS at_endpoint,
        array_agg(unheard) FILTER (WHERE unheard IS NOT NULL) AS unheard,
        array_agg(seq) FILTER (WHERE copies) AS copy_seqs, array_agg(id) FILTER (WHERE copies) AS copy_ids,
        array_agg(has_one_key) FILTER (WHERE copies) AS one_keys,
        array_agg(seq) FILTER (WHERE misses) AS missed_seqs, array_agg(id) FILTER (WHERE misses) AS missed_ids
    INTO got FROM pairs, LATERAL (SELECT (id > (SELECT id FROM last)) IS TRUE AS is_later) place,
        LATERAL (SELECT NOT is_later AND NOT is_behind AS copies, NOT is_later AND is_behind AS misses) fate;

    IF got.missed_ids IS NOT NULL THEN
        INSERT INTO endpoint_missed SELECT * FROM unnest(got.missed_ids, got.missed_seqs) ON CONFLICT DO NOTHING;
    END IF;
    PERFORM copy_for_endpoints(route_name, got.copy_seqs, got.copy_ids, got.one_keys);
    IF after_endpoint IS NULL THEN
        untenanted := got.unheard;
    ELSE
        DELETE FROM fan_out_progress WHERE route = fanning AND seq = ANY(got.seqs);
    END IF;
    IF got.at_endpoint IS NULL THEN
        INSERT INTO receipt (route, seq) SELECT fanning, unnest(got.seqs) ON CONFLICT DO NOTHING;
        done := got.size;
    ELSE
        INSERT INTO fan_out_progress (route, seq, at_endpoint) SELECT fanning, unnest(got.seqs), got.at_endpoint;
        done := 0;
    END IF;
END $$;
