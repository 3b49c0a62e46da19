-- name: lock_migrations
-- A transaction's lock, so that a pooler cannot strand it.
SELECT pg_advisory_xact_lock(hashtextextended('relay migrate ' || $1, 0));

-- name: has_schema
-- The catalog is read as a table: its caches may not yet show a migration that this one waited for.
SELECT EXISTS (
    SELECT FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE nspname = $1::text AND relname = 'schema_version');

-- name: schema_version
SELECT coalesce(max(version), 0), coalesce(max(oldest_reader), 0) FROM {schema}.schema_version;

-- name: prepare_schema
-- CREATE SCHEMA IF NOT EXISTS would ask for a right that the owner of a ready-made schema may lack.
DO $$ BEGIN
    IF to_regnamespace({schema_text}) IS NULL THEN
        CREATE SCHEMA {schema};
    END IF;
END $$;
CREATE TABLE {schema}.schema_version (
    version       integer PRIMARY KEY,
    oldest_reader integer NOT NULL DEFAULT 1, -- releases that know no later version cannot run on this one
    applied_at    timestamptz NOT NULL DEFAULT now()
);

-- name: record_version
INSERT INTO {schema}.schema_version (version) VALUES ({version});
