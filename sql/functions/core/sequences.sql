-- Logical replication copies rows and not sequences, so on a copy of the database they start again.

-- Whether the sequence had to be moved on.
CREATE OR REPLACE FUNCTION {schema}.advance(sequence regclass, at_least bigint) RETURNS boolean LANGUAGE sql
RETURN CASE WHEN at_least > coalesce(pg_sequence_last_value(sequence), 0) THEN setval(sequence, at_least) > 0 ELSE false END;

-- Rows that producers wrote to the copy have lower positions than older ones. They go to the back.
CREATE OR REPLACE FUNCTION {schema}.repair_positions() RETURNS boolean LANGUAGE plpgsql {pinned} AS $$
DECLARE
    newest record;
    drawn bigint;
BEGIN
    SELECT position, created_at INTO newest FROM outbox
    WHERE position > (SELECT last_position()) ORDER BY position DESC LIMIT 1;
    drawn := last_position();
    IF (newest.position > drawn) IS NOT TRUE THEN
        RETURN false;
    END IF;
    PERFORM advance({positions}, 2 * newest.position);
    WITH moved AS (
        DELETE FROM outbox WHERE position BETWEEN 1 AND drawn AND created_at > newest.created_at
        RETURNING outbox AS old, position
    )
    INSERT INTO outbox OVERRIDING SYSTEM VALUE
    SELECT new.* FROM moved, jsonb_populate_record(old, jsonb_build_object('position', newest.position + moved.position)) new;
    RETURN true;
END $$;

-- Moves each sequence past the rows that it has numbered. Needs the intake lock.
CREATE OR REPLACE FUNCTION {schema}.repair_sequences() RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    repaired boolean := repair_positions();
    newest record;
    owned record;
    highest bigint;
BEGIN
    LOCK outbox_floor IN ROW EXCLUSIVE MODE; -- before reading it: a REINDEX between that and a write would deadlock
    SELECT seq, log_bytes + size AS bytes INTO newest FROM message ORDER BY seq DESC LIMIT 1;
    repaired := advance('last_seq', greatest(
        newest.seq, (SELECT swept_seq FROM sweep), (SELECT max(epoch_seq) FROM route),
        (SELECT max((SELECT max(seq) FROM dead_letter WHERE route = r.id)) FROM route r))) OR repaired;
    PERFORM advance('log_bytes', newest.bytes);
    FOR owned IN
        -- By name, since the schema may hold the application's tables too.
        SELECT pg_get_serial_sequence(its_table, its_column)::regclass AS sequence, *
        FROM (VALUES ('route', 'id'), ('refused', 'position')) identities(its_table, its_column)
    LOOP
        -- Another table's lock is no reason to keep a worker from joining.
        BEGIN
            EXECUTE format('LOCK %s IN ACCESS SHARE MODE NOWAIT', owned.its_table);
            EXECUTE format('SELECT max(%I) FROM %s', owned.its_column, owned.its_table) INTO highest;
            PERFORM advance(owned.sequence, highest);
        EXCEPTION WHEN lock_not_available THEN
            NULL;
        END;
    END LOOP;
    IF repaired OR last_position() < (SELECT candidate - 1 FROM outbox_floor) THEN
        PERFORM drop_floors();
    END IF;
END $$;
