-- One row for each source. Addresses and secrets stay in settings.
CREATE TABLE {schema}.source (
    name          text PRIMARY KEY,
    kind          text NOT NULL,
    -- For a captured table: what `relay migrate` installed, and on what.
    table_name    text,
    function_name text,
    digest        text, -- of the function's body
    columns       text[], -- those that it reads
    table_oid     oid, -- this and the next find a column that was renamed
    column_numbers smallint[],
    shape         text, -- see `table_shape`
    deletes_rows  boolean NOT NULL DEFAULT false,
    app_routes    text[] NOT NULL DEFAULT '{}', -- of the last app that migrated with it
    backfilled_to json, -- the last primary key that an unfinished backfill has sent
    -- For a broker: the last report of a host that reads it.
    reader        uuid,
    state         text NOT NULL DEFAULT 'ok' CHECK (state IN ('ok', 'held_back', 'failing')),
    cause         text,
    since         timestamptz,
    waiting       bigint,
    lag_seconds   float8,
    seen_at       timestamptz,
    -- For a RabbitMQ stream, which does not remember its readers: the last message that was stored.
    stream        text,
    stream_offset bigint,
    stream_head   text -- a digest of its first message, which tells it from a new stream of that name
) WITH (fillfactor = 20);

-- INSERT, UPDATE or DELETE for a captured row. Its body is then {"old": ..., "new": ..., "left_out": [...]}.
ALTER TABLE {schema}.refused ADD operation text,
    ADD lacked_column boolean NOT NULL DEFAULT false; -- the trigger read one that was gone
