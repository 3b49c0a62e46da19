-- How messages ended. See core/endings.sql.

-- What one settle acknowledged for a route: for each run, its lane and a stretch of it.
CREATE TABLE {schema}.delivery (
    last_seq  bigint NOT NULL,
    first_seq bigint NOT NULL,
    at        timestamptz NOT NULL,
    route     integer NOT NULL,
    lanes     bigint[] NOT NULL,
    firsts    bigint[] NOT NULL,
    lasts     bigint[] NOT NULL,
    but_for   bigint[], -- messages in those stretches that failed or were still running
    PRIMARY KEY (last_seq, route, at)
);
-- Compressing them would cost a settle more than writing them.
ALTER TABLE {schema}.delivery
    ALTER lanes SET STORAGE EXTERNAL, ALTER firsts SET STORAGE EXTERNAL, ALTER lasts SET STORAGE EXTERNAL;

-- A message that a route will not deliver. `route` and `seq` are 0 if it never left the outbox.
CREATE TABLE {schema}.dropped (
    id      uuid NOT NULL,
    seq     bigint NOT NULL DEFAULT 0,
    at      timestamptz NOT NULL DEFAULT clock_timestamp(),
    route   integer NOT NULL DEFAULT 0,
    repeats uuid, -- the message that a duplicate repeated, if that is known
    how     text NOT NULL
        CHECK (how IN ('purged', 'discarded', 'retried', 'expired', 'cancelled', 'duplicate', 'replaced')),
    topic   text NOT NULL,
    PRIMARY KEY (id, route, seq, at)
);
CREATE INDEX dropped_age ON {schema}.dropped (at);

-- Sum `messages` for the number ever dropped. Writers only add rows, which retention folds together.
CREATE TABLE {schema}.drop_count (
    id       uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    at       timestamptz NOT NULL DEFAULT clock_timestamp(), -- of the latest
    messages bigint NOT NULL CHECK (messages > 0),
    route    integer NOT NULL,
    how      text NOT NULL
);

-- A message's latest failed attempts on a route. A new one takes the slot of the oldest.
CREATE TABLE {schema}.attempt (
    id        uuid NOT NULL,
    seq       bigint NOT NULL,
    at        timestamptz NOT NULL,
    seconds   float8, -- NULL where the worker died
    route     integer NOT NULL,
    slot      integer NOT NULL,
    number    integer NOT NULL,
    worker    text NOT NULL,
    host      text,
    error     text NOT NULL,
    traceback text,
    PRIMARY KEY (id, route, seq, slot)
);
CREATE INDEX attempt_age ON {schema}.attempt (at);

ALTER TABLE {schema}.dead_letter
    ADD fingerprint text, -- the type and place of its last error
    ADD failures    jsonb; -- its rows of `attempt`, oldest first, so that retention need not keep them

-- A row for each route that owes a message with a `watch`, or one with route 0 while none does. `ending`
-- is set once, by the transaction that ends the message. Whoever set the watch deletes the rows.
CREATE TABLE {schema}.watched (
    watch  uuid NOT NULL,
    part   bigint NOT NULL, -- the message's position in the outbox, which its routes' rows share
    id     uuid NOT NULL,
    seq    bigint,
    route  integer NOT NULL,
    ending text CHECK (ending IN (
        'delivered', 'dead', 'purged', 'expired', 'cancelled', 'duplicate', 'replaced', 'erased', 'removed')),
    PRIMARY KEY (watch, part, route)
);
CREATE INDEX watched_owed ON {schema}.watched (seq, route) WHERE ending IS NULL;
CREATE INDEX watched_open ON {schema}.watched (watch) WHERE ending IS NULL;
CREATE INDEX watched_seq ON {schema}.watched (seq);
