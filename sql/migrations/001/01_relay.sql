-- The tables. Names in braces are filled in by relay/store/sql_files.py, here and in every other file.

-- Producers write here, and need rights on nothing else.
CREATE TABLE {schema}.outbox (
    position      bigint GENERATED ALWAYS AS IDENTITY,
    created_at    timestamptz NOT NULL DEFAULT clock_timestamp(),
    deliver_at    timestamptz,
    id            uuid NOT NULL DEFAULT gen_random_uuid(),
    only_route    integer, -- set by the relay on a copy that one route is to get again
    topic         text NOT NULL,
    key           text,
    dedupe_key    text,
    headers       jsonb,
    payload       json, -- not jsonb, which would rewrite the text
    payload_bytes bytea,
    CONSTRAINT topic_is_1_to_255_bytes CHECK (octet_length(topic) BETWEEN 1 AND 255),
    CONSTRAINT keys_are_at_most_1024_bytes
        CHECK (greatest(octet_length(key), octet_length(dedupe_key)) <= 1024),
    CONSTRAINT one_of_payload_and_payload_bytes CHECK (num_nulls(payload, payload_bytes) = 1),
    CONSTRAINT payload_is_at_most_16_mb
        CHECK (coalesce(octet_length(payload::text), octet_length(payload_bytes)) <= 16777216),
    CONSTRAINT headers_are_an_object_of_strings CHECK (
        jsonb_typeof(headers) = 'object' AND NOT headers @? 'strict $.* ? (@.type() != "string")'
    ),
    CONSTRAINT headers_are_at_most_16_kb CHECK (octet_length(headers::text) <= 16384),
    -- Far enough inside the years that Python's datetime can hold.
    CONSTRAINT times_are_in_the_years_1900_to_9000 CHECK (
        least(created_at, deliver_at) >= '1900-01-01Z' AND greatest(created_at, deliver_at) < '9000-01-01Z'
    )
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = off);

-- Messages and errors are Unicode. Text that the server could not convert would fail every read or settle.
DO $$ BEGIN
    IF pg_catalog.getdatabaseencoding() = 'SQL_ASCII' THEN -- stores any bytes, so UTF-8 is safe in it
        ALTER TABLE {schema}.outbox ADD CONSTRAINT text_is_utf8
            CHECK (convert_to(concat_ws(' ', topic, key, headers, payload), 'UTF8') IS NOT NULL);
    ELSIF pg_catalog.getdatabaseencoding() <> 'UTF8' THEN
        RAISE USING MESSAGE = 'outbox-relay needs a database whose encoding is UTF8, and this one has '
            || pg_catalog.getdatabaseencoding() || '. Make one with: createdb --encoding=UTF8 --template=template0';
    END IF;
END $$;

-- Each row is in one of these, so intake never walks past messages that are not due.
CREATE INDEX outbox_ready ON {schema}.outbox (position) WHERE deliver_at IS NULL OR deliver_at <= created_at;
CREATE INDEX outbox_delayed ON {schema}.outbox (deliver_at, position) WHERE deliver_at > created_at;
-- For cancelling and replacing a delayed message.
CREATE INDEX outbox_delayed_id ON {schema}.outbox (id) WHERE deliver_at > created_at;
CREATE INDEX outbox_delayed_dedupe_key ON {schema}.outbox (dedupe_key)
    WHERE deliver_at > created_at AND dedupe_key IS NOT NULL;
-- Without a key, a publication FOR ALL TABLES would forbid deletes.
ALTER TABLE {schema}.outbox REPLICA IDENTITY FULL;

-- A large payload is compressed once, by the producer's insert, and quickly where the server can.
DO $$ BEGIN
    ALTER TABLE {schema}.outbox ALTER payload SET COMPRESSION lz4, ALTER payload_bytes SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    NULL;
END $$;

-- No row that is ready, or could yet be committed, has a position below the floor. See 10_tidy.sql.
CREATE TABLE {schema}.outbox_floor (
    only_row          boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    floor             bigint NOT NULL DEFAULT -(1::bigint << 62),
    candidate         bigint NOT NULL DEFAULT 0, -- the next floor, once these transactions have ended
    candidate_writers text[] NOT NULL DEFAULT '{}'
);
INSERT INTO {schema}.outbox_floor DEFAULT VALUES;

-- A delayed message that is changed to go at once comes due now. Its old position may be below the floor.
CREATE FUNCTION {schema}.come_due_now() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.deliver_at := greatest(pg_catalog.clock_timestamp(), NEW.created_at + interval '1 microsecond');
    RETURN NEW;
END $$;
CREATE TRIGGER come_due_now BEFORE UPDATE ON {schema}.outbox FOR EACH ROW
    WHEN (OLD.deliver_at > OLD.created_at AND (NEW.deliver_at > NEW.created_at) IS NOT TRUE)
    EXECUTE FUNCTION {schema}.come_due_now();

-- The log. A payload is stored once, however many routes want it.
CREATE TABLE {schema}.message (
    seq           bigint PRIMARY KEY,
    lane          bigint, -- the key's hash, always negative
    log_bytes     bigint NOT NULL, -- bytes ever logged before this intake; retention measures by it
    created_at    timestamptz NOT NULL,
    taken_at      timestamptz NOT NULL,
    id            uuid NOT NULL,
    size          integer NOT NULL,
    is_copy       boolean NOT NULL,
    -- Route ids, negated where owed in key order; empty while unrouted. See also 21_withdrawing.sql.
    routes        integer[] NOT NULL,
    topic         text NOT NULL,
    key           text,
    headers       jsonb,
    payload       json,
    payload_bytes bytea
) WITH (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = off);
ALTER TABLE {schema}.message ALTER payload SET STORAGE EXTERNAL, ALTER payload_bytes SET STORAGE EXTERNAL;
-- Reading a key asks for `seq + 0`, so that no statistics can talk the planner into the primary key.
CREATE INDEX message_lane ON {schema}.message (lane, (seq + 0)) WHERE lane IS NOT NULL;
CREATE INDEX message_unrouted ON {schema}.message (seq) WHERE routes = '{}';

-- Set only under the intake lock. Unlike a counter row, a sequence leaves no dead versions.
CREATE SEQUENCE {schema}.last_seq MINVALUE 0;
CREATE SEQUENCE {schema}.log_bytes MINVALUE 0;

-- How far retention has read the log: once for all of it, and again for what it had to leave.
CREATE TABLE {schema}.sweep (
    only_row     boolean PRIMARY KEY DEFAULT true CHECK (only_row),
    swept_seq    bigint NOT NULL DEFAULT 0,
    reswept_seq  bigint NOT NULL DEFAULT 0,
    empty_seq    bigint NOT NULL DEFAULT 0 -- nothing is left up to here
);
INSERT INTO {schema}.sweep DEFAULT VALUES;

CREATE TABLE {schema}.dedupe (
    key      text COLLATE "C" PRIMARY KEY,
    taken_at timestamptz NOT NULL
);
CREATE INDEX dedupe_age ON {schema}.dedupe (taken_at);

-- Addresses and secrets are not here: they stay in settings.
CREATE TABLE {schema}.route (
    id                integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    name              text NOT NULL UNIQUE,
    topics            text[] NOT NULL, -- as last registered
    registered_by     text, -- the worker that did so; NULL for `relay migrate`
    -- What intake matches: those topics, and the ones that any live worker has for this route.
    likes             text[] NOT NULL DEFAULT '{}',
    regexes           text[] NOT NULL DEFAULT '{}',
    ordered           boolean NOT NULL,
    dead_holds_key    boolean NOT NULL,
    rate_limit        float8, -- messages a second, over all hosts
    max_in_flight     integer, -- over all hosts
    paused            boolean NOT NULL DEFAULT false,
    epoch             integer NOT NULL DEFAULT 0, -- that of all its runs; see 10_tidy.sql
    epoch_seq         bigint NOT NULL DEFAULT 0, -- where the log stood when it began
    -- While set, the route has yet to be given the unrouted messages, or the history, after this seq.
    unrouted_after    bigint,
    history_after     bigint,
    history_since     timestamptz,
    last_error        text,
    last_error_at     timestamptz,
    unreachable_since timestamptz
);

-- A route's rate limit has been used up until this time.
CREATE TABLE {schema}.allowance (
    route       integer PRIMARY KEY REFERENCES {schema}.route ON DELETE CASCADE,
    spent_until timestamptz NOT NULL
) WITH (fillfactor = 10);

-- A run is a stretch of the log that one route still owes. A negative lane holds one key's
-- messages; any other run holds a range of messages in no order, and its lane is its last seq.
-- A range may hold the first owed message of a key: see 03_lone.sql.
CREATE TABLE {schema}.run (
    lane      bigint NOT NULL,
    first_seq bigint NOT NULL,
    last_seq  bigint NOT NULL,
    size      bigint NOT NULL, -- how many messages
    due       timestamptz NOT NULL, -- infinity while a dead letter holds the key
    token     bigint,
    route     integer NOT NULL,
    epoch     integer NOT NULL DEFAULT 0,
    claimed   integer NOT NULL DEFAULT 0, -- how many of them the worker has
    -- The next four belong to the first message.
    attempts  integer NOT NULL DEFAULT 0,
    crashes   smallint NOT NULL DEFAULT 0, -- workers that died with only this in flight
    suspicion smallint NOT NULL DEFAULT 0, -- workers that died with this in flight
    counted   boolean NOT NULL DEFAULT false, -- claimed under a route's limit
    error     text,
    worker    text COLLATE "C",
    -- A range of more than one position. An index that named `first_seq` would slow every key's settle.
    is_span   boolean GENERATED ALWAYS AS (first_seq < lane) STORED,
    PRIMARY KEY (route, lane, epoch)
) WITH (
    -- Room in each page, and no index on the worker, let a claim update a row without touching an index.
    fillfactor = 45,
    autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 5000, vacuum_truncate = off
);
CREATE INDEX run_due ON {schema}.run (route, epoch, due) WHERE suspicion < 2;
CREATE INDEX run_suspect ON {schema}.run (route, suspicion, due) WHERE suspicion >= 2;
CREATE INDEX run_range ON {schema}.run (route, epoch, (lane + 0)) WHERE lane >= 0;
CREATE INDEX run_span ON {schema}.run (route, epoch, (lane + 0)) WHERE is_span;
CREATE INDEX run_counted ON {schema}.run (route, epoch) WHERE counted;

-- A whole copy, so that retention need not keep the log's.
CREATE TABLE {schema}.dead_letter (
    route         integer NOT NULL REFERENCES {schema}.route,
    seq           bigint NOT NULL,
    held_lane     bigint, -- the run that waits for it, if it holds its key
    died_at       timestamptz NOT NULL DEFAULT now(),
    attempts      integer NOT NULL,
    error         text NOT NULL,
    created_at    timestamptz NOT NULL,
    id            uuid NOT NULL,
    topic         text NOT NULL,
    key           text,
    headers       jsonb,
    payload       json,
    payload_bytes bytea,
    PRIMARY KEY (route, seq)
);
CREATE INDEX dead_letter_id ON {schema}.dead_letter (id);

-- One row for each worker. The worker adds it, and its parent keeps it fresh.
CREATE TABLE {schema}.heartbeat (
    worker     text COLLATE "C" PRIMARY KEY,
    host       text NOT NULL,
    pid        integer NOT NULL,
    state      text NOT NULL DEFAULT 'running',
    routes     jsonb NOT NULL, -- the topics of each route that it serves, by name
    session    bigint NOT NULL, -- counts its connections; a claim from an earlier one is refused
    started_at timestamptz NOT NULL DEFAULT now(),
    beat_at    timestamptz NOT NULL,
    expires_at timestamptz NOT NULL
) WITH (fillfactor = 20);

-- NOTIFY serialises commits across the cluster, so it is sent only while an idle host holds this lock.
CREATE FUNCTION {schema}.wake_hosts() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_catalog.pg_notify('relay_' || TG_RELID, '');
    RETURN NULL;
END $$;
CREATE TRIGGER wake_hosts AFTER INSERT ON {schema}.outbox FOR EACH STATEMENT
    WHEN (NOT pg_try_advisory_xact_lock_shared({outbox}::regclass::oid::integer, 0))
    EXECUTE FUNCTION {schema}.wake_hosts();
