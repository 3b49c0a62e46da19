-- One row for each schedule that a host has declared. Its payload stays in settings.
CREATE TABLE {schema}.schedule (
    name        text PRIMARY KEY,
    timing      text NOT NULL, -- '0 3 * * * Europe/Oslo' or 'every 600 s'
    topic       text NOT NULL,
    fingerprint text NOT NULL, -- of the whole definition; only a host that has the same one fires it
    next_at     timestamptz NOT NULL,
    last_at     timestamptz, -- when it last fired
    seen_at     timestamptz NOT NULL -- renewed every few seconds while a running host has this definition
) WITH (fillfactor = 50);
