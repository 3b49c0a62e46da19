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

-- Version 1 took nothing in while a route was behind, so such a route has missed nothing. What it has been
-- given is still in the outbox, and goes first: see `catch_up`.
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
