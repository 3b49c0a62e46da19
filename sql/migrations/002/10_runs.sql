-- Priorities, tenants' turns and limits, expiry and cancelling.

ALTER TABLE {schema}.message
    ADD priority   smallint,
    ADD deliver_at timestamptz, -- NULL unless it was delayed
    ADD expires_at timestamptz;
ALTER TABLE {schema}.dead_letter
    ADD lane       bigint,
    ADD priority   smallint,
    ADD expires_at timestamptz;

-- A range has one priority and one tenant. A key's run has those of its first message.
ALTER TABLE {schema}.run
    ADD priority   smallint NOT NULL DEFAULT 0,
    ADD width      integer, -- while it is `counted`, how many of its messages may be in flight at once
    ADD watched    boolean NOT NULL DEFAULT false, -- some of its messages may be in `watched`
    ADD expires_at timestamptz, -- when to look for expired messages; NULL if none can expire
    ADD tenant     text COLLATE "C" NOT NULL DEFAULT '',
    ADD CONSTRAINT a_claim_has_a_worker_and_a_token CHECK ((worker IS NULL) = (token IS NULL)) NOT VALID;
DROP INDEX {schema}.run_due, {schema}.run_counted;
CREATE INDEX run_due ON {schema}.run (route, epoch, priority, tenant, due) WHERE suspicion < 2;
CREATE INDEX run_counted ON {schema}.run (route, epoch, tenant) WHERE counted;
CREATE INDEX run_expiring ON {schema}.run (route, epoch, expires_at) WHERE expires_at IS NOT NULL;

-- Says that a tenant may have work at a priority from `due` on. See core/turns.sql.
CREATE TABLE {schema}.ticket (
    due      timestamptz NOT NULL,
    nonce    float8 NOT NULL DEFAULT random(), -- so that adding a ticket never waits for another transaction
    route    integer NOT NULL,
    epoch    integer NOT NULL,
    priority smallint NOT NULL,
    tenant   text COLLATE "C" NOT NULL,
    PRIMARY KEY (route, epoch, tenant, priority, nonce)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = off);
-- Partial, so that only a query that asks for it can use it.
CREATE INDEX ticket_due ON {schema}.ticket (route, epoch, priority, due) WHERE due < 'infinity';

-- One tenant's own limits on a route. Claims only read it, so an application's transaction may write it.
CREATE TABLE {schema}.tenant_limit (
    route         integer NOT NULL REFERENCES {schema}.route ON DELETE CASCADE,
    tenant        text COLLATE "C" NOT NULL,
    max_in_flight integer CHECK (max_in_flight > 0), -- NULL for the route's `tenant_max_in_flight`
    rate_limit    float8 CHECK (rate_limit > 0), -- messages a second
    held_until    timestamptz,
    PRIMARY KEY (route, tenant)
) WITH (fillfactor = 70);

-- A tenant's rate limit has been used up until this time.
CREATE TABLE {schema}.tenant_allowance (
    route       integer NOT NULL,
    tenant      text COLLATE "C" NOT NULL,
    spent_until timestamptz NOT NULL,
    PRIMARY KEY (route, tenant)
) WITH (fillfactor = 30);

-- A logged message that a route is not to start again. Route 0 is for one that has no route yet.
CREATE TABLE {schema}.cancellation (
    seq   bigint NOT NULL,
    nonce float8 NOT NULL DEFAULT random(), -- so that cancelling never waits for another transaction
    route integer NOT NULL,
    PRIMARY KEY (route, seq, nonce)
);

-- The message that first had the key. Version 1's rows have none, and hold for every topic and tenant.
ALTER TABLE {schema}.dedupe ADD id uuid;
