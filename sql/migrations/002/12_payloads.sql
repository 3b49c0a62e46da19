-- A large payload is written once, and the outbox and the log point at it. See core/payloads.sql.

CREATE TABLE {schema}.large_payload (
    -- The time and then random bytes: the index grows at one end, and needs no sequence.
    id            uuid PRIMARY KEY DEFAULT
        encode(timestamptz_send(clock_timestamp()) || substr(uuid_send(gen_random_uuid()), 9), 'hex')::uuid,
    payload       json,
    payload_bytes bytea
) WITH (autovacuum_vacuum_scale_factor = 0.05, vacuum_truncate = off);
-- What fits in a page stays in its row, which is far quicker to read than TOAST.
ALTER TABLE {schema}.large_payload ALTER payload SET STORAGE MAIN, ALTER payload_bytes SET STORAGE MAIN;
DO $$ BEGIN
    ALTER TABLE {schema}.large_payload ALTER payload SET COMPRESSION lz4, ALTER payload_bytes SET COMPRESSION lz4;
EXCEPTION WHEN feature_not_supported THEN
    NULL;
END $$;
DO $$ BEGIN
    IF pg_catalog.getdatabaseencoding() = 'SQL_ASCII' THEN
        ALTER TABLE {schema}.large_payload ADD CONSTRAINT text_is_utf8
            CHECK (payload IS NULL OR convert_to(payload::text, 'UTF8') IS NOT NULL);
    END IF;
END $$;

-- How many rows point at a payload, besides one. A table of its own, since an UPDATE would write the payload again.
CREATE TABLE {schema}.payload_share (
    id     uuid PRIMARY KEY,
    others bigint NOT NULL
) WITH (fillfactor = 70);

-- The pointers of dropped outbox rows, which are yet to be counted off. An application's transaction may drop
-- rows, and must lock nothing that the relay needs.
CREATE TABLE {schema}.dropped_payload (
    id    uuid NOT NULL,
    nonce float8 NOT NULL DEFAULT random(),
    PRIMARY KEY (id, nonce)
);

ALTER TABLE {schema}.message ADD payload_id uuid, ADD payload_size integer;
