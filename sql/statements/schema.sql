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

-- name: lock_tables
-- Waiting for a table's lock makes producers queue behind us, so each try gives up quickly and lets go of all.
DO $$
DECLARE
    usual_timeout text := current_setting('lock_timeout');
    existing text := (
        SELECT string_agg(to_regclass(format('%s.%I', {schema_text}, name))::text, ', ' ORDER BY n)
        FROM unnest({tables}::text[]) WITH ORDINALITY listed(name, n));
BEGIN
    PERFORM set_config('lock_timeout', '250ms', true);
    FOR tries_left IN REVERSE {tries} - 1..0 LOOP
        BEGIN
            EXECUTE 'LOCK TABLE ' || existing;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            IF tries_left = 0 THEN
                RAISE lock_not_available USING MESSAGE =
                    'another session, perhaps a backup, holds a lock on the relay''s tables. Try again when it has ended';
            END IF;
        END;
        PERFORM pg_sleep(0.2 + random() * 0.4);
    END LOOP;
    PERFORM set_config('lock_timeout', usual_timeout, true);
END $$;

-- name: drop_outdated_functions
-- Those that are gone or have a new signature, and those of ours that are built on them. The rest keep their
-- grants. Nothing cascades, and only recorded functions are touched, since the schema may be shared.
DO $$
DECLARE
    outdated oid[] := ARRAY(
        WITH RECURSIVE ours AS (
            SELECT p.oid, f.signature IS DISTINCT FROM {signatures}::json ->> f.name OR f.signature IS NULL AS changed
            FROM {schema}.schema_function f JOIN pg_proc p ON p.proname = f.name AND p.pronargs = f.arguments
            WHERE p.pronamespace = {schema_text}::regnamespace
        ), doomed AS (
            SELECT oid FROM ours WHERE changed
            UNION
            SELECT ours.oid FROM doomed
                JOIN pg_depend d ON d.refclassid = 'pg_proc'::regclass AND d.refobjid = doomed.oid
                JOIN ours ON d.classid = 'pg_proc'::regclass AND d.objid = ours.oid
        )
        SELECT oid FROM doomed);
    command text;
BEGIN
    FOR command IN
        SELECT format('DROP TRIGGER %I ON %s', tgname, tgrelid::regclass)
        FROM pg_trigger JOIN pg_class c ON c.oid = tgrelid
        WHERE tgfoid = ANY(outdated) AND c.relnamespace = {schema_text}::regnamespace
    LOOP
        EXECUTE command;
    END LOOP;
    IF outdated <> '{}' THEN
        EXECUTE 'DROP ROUTINE ' || array_to_string(outdated::regprocedure[], ', ');
    END IF;
END $$;

-- name: record_functions
-- The age picks out those that this transaction has written.
DELETE FROM {schema}.schema_function;
INSERT INTO {schema}.schema_function (name, arguments, signature, body, release)
SELECT proname, pronargs, given.value, sha256(convert_to(prosrc, 'UTF8')), '{release}'
FROM pg_proc p JOIN json_each_text({signatures}) given ON given.key = proname
WHERE pronamespace = {schema_text}::regnamespace AND age(p.xmin) <= 0;

-- name: stale_functions
SELECT name FROM {schema}.schema_function f
WHERE release <> $1 OR NOT EXISTS (
    SELECT FROM pg_proc WHERE pronamespace = {schema_text}::regnamespace
        AND proname = f.name AND pronargs = f.arguments AND sha256(convert_to(prosrc, 'UTF8')) = f.body)
UNION
SELECT 'all' WHERE NOT EXISTS (SELECT FROM {schema}.schema_function)
ORDER BY 1;
