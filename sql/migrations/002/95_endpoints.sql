-- An endpoint gets several requests at once. On its delivery route it is a tenant, named by its id.

DROP TRIGGER IF EXISTS follow_endpoint ON {schema}.endpoint;
ALTER TABLE {schema}.endpoint
    ADD max_in_flight   integer, -- NULL for the route's `endpoint_max_in_flight`
    ADD rate_limit      float8, -- requests a second
    ADD serial          boolean NOT NULL DEFAULT false,
    -- The relay keeps the rest.
    ADD sealed_headers  bytea,
    ADD header_names    text[] NOT NULL DEFAULT '{}',
    ADD has_one_key     boolean NOT NULL DEFAULT false, -- follows `serial` whenever nothing is owed
    ADD is_behind       boolean NOT NULL DEFAULT false, -- its messages go to `endpoint_missed`
    ADD unrecoverable   bigint NOT NULL DEFAULT 0, -- how many of those retention has taken
    ADD held_until      timestamptz,
    ADD backoffs        integer NOT NULL DEFAULT 0, -- as a whole, since its last success
    ADD last_error      text,
    ADD told_of_failing boolean NOT NULL DEFAULT false,
    DROP attempts_made,
    ADD CONSTRAINT max_in_flight_is_1_to_1000 CHECK (max_in_flight BETWEEN 1 AND 1000),
    ADD CONSTRAINT rate_limit_is_a_positive_number CHECK (rate_limit BETWEEN 1e-7 AND 1e7),
    ADD CONSTRAINT headers_are_sealed_by_the_relay CHECK (substr(sealed_headers, 1, 1) = '\x01');
ALTER TABLE {schema}.endpoint RENAME last_attempt_at TO last_failure_at;
CREATE INDEX endpoint_changing_order ON {schema}.endpoint (route) WHERE serial <> has_one_key;
CREATE INDEX endpoint_recovering ON {schema}.endpoint (route) WHERE is_behind AND disabled_at IS NULL;
CREATE INDEX endpoint_failing ON {schema}.endpoint (route, failing_since)
    WHERE failing_since IS NOT NULL AND disabled_at IS NULL;

-- Kept by age. With no foreign key, recording one never waits for an application's transaction.
ALTER TABLE {schema}.endpoint_attempt
    DROP CONSTRAINT endpoint_attempt_endpoint_fkey,
    DROP slot,
    ADD key_hash bigint, -- of the message's key, so that `relay erase` finds a reply that may quote it
    ADD reply    text,
    RESET (fillfactor);
DELETE FROM {schema}.endpoint_attempt twin USING {schema}.endpoint_attempt kept
WHERE (twin.endpoint, twin.at, twin.message_id) = (kept.endpoint, kept.at, kept.message_id) AND twin.ctid > kept.ctid;
ALTER TABLE {schema}.endpoint_attempt ADD PRIMARY KEY (endpoint, at, message_id);
CREATE INDEX endpoint_attempt_key ON {schema}.endpoint_attempt (key_hash) WHERE key_hash IS NOT NULL;

-- The messages that passed an endpoint by while it was disabled.
CREATE TABLE {schema}.endpoint_missed (
    endpoint uuid NOT NULL,
    seq      bigint NOT NULL,
    PRIMARY KEY (endpoint, seq)
);

-- A message has been copied for its endpoints up to this one. See functions/features/endpoint_fan_out.sql.
CREATE TABLE {schema}.fan_out_progress (
    seq         bigint NOT NULL,
    route       integer NOT NULL,
    at_endpoint uuid NOT NULL,
    PRIMARY KEY (route, seq)
);

-- What a change to an endpoint leaves for the relay to do. See functions/features/endpoint_upkeep.sql.
CREATE TABLE {schema}.endpoint_chore (
    endpoint uuid NOT NULL,
    at       timestamptz NOT NULL DEFAULT clock_timestamp(),
    nonce    float8 NOT NULL DEFAULT random(), -- so that adding one never waits for another transaction
    delivery integer NOT NULL REFERENCES {schema}.route ON DELETE CASCADE,
    chore    text NOT NULL CHECK (chore IN ('retry', 'remove')),
    PRIMARY KEY (endpoint, nonce)
);

CREATE INDEX dead_letter_tenant ON {schema}.dead_letter (route, (headers ->> 'tenant'), seq) WHERE headers ? 'tenant';

-- Version 1's copies have the key `endpoint:ID`, and no tenant. An endpoint that is still owed some keeps
-- that one key until they are gone, so that no later message overtakes them.
UPDATE {schema}.outbox SET headers = coalesce(headers, '{}') || jsonb_build_object('tenant', substr(key, 10))
WHERE starts_with(key, 'endpoint:')
    AND only_route IN (SELECT id FROM {schema}.route WHERE topics = '{}' AND name LIKE '%-delivery');
UPDATE {schema}.dead_letter SET headers = coalesce(headers, '{}') || jsonb_build_object('tenant', substr(key, 10))
WHERE starts_with(key, 'endpoint:')
    AND route IN (SELECT id FROM {schema}.route WHERE topics = '{}' AND name LIKE '%-delivery');
UPDATE {schema}.run SET tenant = e.id::text
FROM {schema}.endpoint e JOIN {schema}.route d ON d.name = e.route || '-delivery'
WHERE run.route = d.id AND run.lane = hashtextextended({schema}.endpoint_key(e.id) COLLATE "C", 0) | (1::bigint << 63);
INSERT INTO {schema}.ticket (due, route, epoch, priority, tenant)
SELECT DISTINCT now(), route, epoch, priority, tenant FROM {schema}.run WHERE tenant <> '';

UPDATE {schema}.endpoint SET has_one_key = true WHERE id::text IN (
    SELECT tenant FROM {schema}.run UNION SELECT substr(key, 10) FROM {schema}.outbox WHERE only_route IS NOT NULL);
UPDATE {schema}.endpoint SET is_behind = true WHERE disabled_at IS NOT NULL;
UPDATE {schema}.endpoint e SET last_error = (
    SELECT error FROM {schema}.endpoint_attempt WHERE endpoint = e.id ORDER BY at DESC LIMIT 1)
WHERE failing_since IS NOT NULL;
INSERT INTO {schema}.tenant_limit (route, tenant, held_until)
SELECT d.id, e.id::text, 'infinity' FROM {schema}.endpoint e JOIN {schema}.route d ON d.name = e.route || '-delivery'
WHERE disabled_at IS NOT NULL;
