-- A host of version 1 that is still running calls these two to claim and to rejoin. They tell it why it
-- cannot. It may still settle what it has in hand.

CREATE OR REPLACE FUNCTION {schema}.join_relay(text, bigint, text, integer, float8, jsonb, boolean, bigint[])
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE feature_not_supported USING MESSAGE =
        'the schema is now at version 2, so this host claims no more messages. Replace this host with outbox-relay 0.2';
END $$;

CREATE OR REPLACE PROCEDURE {schema}.exchange(
    text, bigint, bigint, integer, float8, boolean, integer[], integer[], integer[], integer, bigint,
    OUT boolean, OUT integer, OUT boolean, OUT record
) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM {schema}.join_relay(NULL, NULL, NULL, NULL, NULL, NULL, NULL, NULL);
END $$;
