-- The host that reads a source, for the kinds that keep their order only with one reader.
CREATE TABLE {schema}.source_lease (
    source     text PRIMARY KEY,
    holder     uuid NOT NULL,
    expires_at timestamptz NOT NULL
) WITH (fillfactor = 20);

-- What a source received and the outbox would not take. Retention leaves it alone.
CREATE TABLE {schema}.refused (
    position   bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    refused_at timestamptz NOT NULL DEFAULT now(),
    source     text NOT NULL,
    reason     text NOT NULL,
    id         uuid NOT NULL,
    topic      text,
    key        text,
    headers    jsonb,
    body       bytea NOT NULL
);
