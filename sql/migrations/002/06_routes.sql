-- The definitions that a route has had. The highest generation is the deployed one. See core/definitions.sql.
CREATE TABLE {schema}.route_definition (
    route       integer NOT NULL REFERENCES {schema}.route ON DELETE CASCADE,
    digest      text COLLATE "C" NOT NULL,
    generation  bigint NOT NULL,
    definition  jsonb NOT NULL,
    deployed_at timestamptz NOT NULL,
    by_migrate  boolean NOT NULL,
    started_at  timestamptz, -- when a host last started or reloaded with it
    served      boolean NOT NULL DEFAULT false, -- by any worker, since it was deployed
    left_at     timestamptz, -- since when no worker has had it
    PRIMARY KEY (route, digest)
);

ALTER TABLE {schema}.heartbeat ADD digests text[] NOT NULL DEFAULT '{}'; -- of the definitions that it serves

ALTER TABLE {schema}.route
    ADD definition   jsonb NOT NULL DEFAULT '{}', -- the deployed one, whole; a feature reads its own keys here
    ADD epoch_at     timestamptz NOT NULL DEFAULT now(), -- when its epoch began
    -- Set while the route is behind. See core/catching_up.sql.
    ADD caught_up_to bigint,
    ADD missed_after bigint; -- intake has passed the route by since this seq

-- Version 1 caught a route up by way of the outbox, where negative positions kept the log's order. What is
-- there would overtake what is still in the log, so such a job is finished in the same way.
DO $$
DECLARE
    ahead CONSTANT bigint := -(1::bigint << 62);
    behind record;
BEGIN
    FOR behind IN
        SELECT * FROM {schema}.route WHERE (unrouted_after IS NOT NULL OR history_after IS NOT NULL)
            AND EXISTS (SELECT FROM {schema}.outbox WHERE position < 0 AND deliver_at IS NULL)
    LOOP
        INSERT INTO {schema}.outbox (position, created_at, id, only_route, topic, key, headers, payload, payload_bytes)
        OVERRIDING SYSTEM VALUE
        SELECT ahead + seq, created_at, id, behind.id, topic, key, headers, payload, payload_bytes FROM {schema}.message
        WHERE seq > behind.history_after AND taken_at >= behind.history_since AND routes <> '{}' AND NOT is_copy
            AND {schema}.takes(topic, behind.likes, behind.regexes);
        WITH adopted AS (
            DELETE FROM {schema}.message
            WHERE routes = '{}' AND seq > behind.unrouted_after AND {schema}.takes(topic, behind.likes, behind.regexes)
            RETURNING *
        )
        INSERT INTO {schema}.outbox (position, created_at, id, topic, key, headers, payload, payload_bytes)
        OVERRIDING SYSTEM VALUE
        SELECT ahead + seq, created_at, id, topic, key, headers, payload, payload_bytes FROM adopted;
        UPDATE {schema}.route SET unrouted_after = NULL, history_after = NULL WHERE id = behind.id;
        UPDATE {schema}.outbox_floor SET floor = ahead;
    END LOOP;
END $$;

-- Any other has been given nothing yet. Nor has it missed anything, since version 1 took nothing in meanwhile.
UPDATE {schema}.route SET caught_up_to = least(unrouted_after, history_after),
    missed_after = (SELECT coalesce(max(seq), 0) FROM {schema}.message)
WHERE unrouted_after IS NOT NULL OR history_after IS NOT NULL;
ALTER TABLE {schema}.route DROP unrouted_after, DROP registered_by;

-- A pattern takes a topic with one of these prefixes only if it spells the prefix out.
CREATE TABLE {schema}.reserved_prefix (prefix text COLLATE "C" PRIMARY KEY);

-- See core/floors.sql.
ALTER TABLE {schema}.outbox_floor
    ADD delayed_floor       timestamptz NOT NULL DEFAULT '-infinity',
    ADD candidate_at        timestamptz NOT NULL DEFAULT '-infinity',
    ADD floor_seq           bigint NOT NULL DEFAULT 0, -- where the log stood when the floors were candidates
    ADD candidate_seq       bigint NOT NULL DEFAULT 0,
    -- The transactions that the floors have left behind, and where the floors were then.
    ADD late_writers        xid8[] NOT NULL DEFAULT '{}',
    ADD late_floors         bigint[] NOT NULL DEFAULT '{}',
    ADD late_delayed_floors timestamptz[] NOT NULL DEFAULT '{}';
