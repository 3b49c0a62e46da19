-- What a tracked handler has saved and returned. Its state is the message's: see features/jobs.sql.
CREATE TABLE {schema}.job (
    message_id uuid NOT NULL,
    seq        bigint NOT NULL,
    updated_at timestamptz NOT NULL DEFAULT now(),
    saver      bigint, -- the attempt that last saved, by a random number of its own
    progress   float8,
    route      integer NOT NULL,
    succeeded  boolean NOT NULL DEFAULT false,
    key        text, -- for `relay erase`
    checkpoint json,
    value      json,
    error      text, -- why the value was not kept
    PRIMARY KEY (message_id, route, seq)
);
CREATE INDEX job_age ON {schema}.job (updated_at, seq);
CREATE INDEX job_key ON {schema}.job (key) WHERE key IS NOT NULL;

-- The messages with one `watch`, and the message that follows when they have all ended.
CREATE TABLE {schema}.message_group (
    watch         uuid PRIMARY KEY,
    size          integer NOT NULL CHECK (size >= 0),
    succeeded     integer NOT NULL DEFAULT 0, -- counted once all have ended
    created_at    timestamptz NOT NULL DEFAULT now(),
    id            uuid NOT NULL DEFAULT gen_random_uuid(),
    topic         text, -- NULL if no message follows
    key           text,
    dedupe_key    text,
    debounce      text,
    headers       jsonb,
    payload       json,
    payload_bytes bytea,
    priority      smallint,
    deliver_at    timestamptz,
    expires_at    timestamptz,
    delay         interval, -- this and the next count from the group's end
    expires_in    interval
);
CREATE INDEX message_group_id ON {schema}.message_group (id);
