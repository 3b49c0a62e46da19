-- A group's parts share a `watch`, for which the core records how each ends.

-- One statement, since intake moves a part from each of these states to the first.
CREATE OR REPLACE FUNCTION {schema}.has_open_parts(its_watch uuid) RETURNS boolean
LANGUAGE plpgsql STABLE {pinned} AS $$
BEGIN
    RETURN EXISTS (SELECT FROM watched WHERE watch = its_watch AND ending IS NULL)
        OR EXISTS (SELECT FROM outbox WHERE watch = its_watch)
        OR EXISTS ( -- a route that is catching up has yet to read it
            SELECT FROM route, LATERAL (
                SELECT FROM watched w, LATERAL (SELECT topic FROM message WHERE seq = w.seq AND NOT is_copy OFFSET 0) m
                WHERE watch = its_watch AND w.seq > caught_up_to AND takes(topic, likes, regexes) LIMIT 1) unread
            WHERE caught_up_to IS NOT NULL);
END $$;

-- Whether a dead letter holds this message's key on the route.
CREATE OR REPLACE FUNCTION {schema}.is_behind_dead(route_id integer, its_seq bigint) RETURNS boolean
LANGUAGE plpgsql STABLE {pinned} AS $$
BEGIN
    RETURN EXISTS (
        SELECT FROM message m, run_owing(in_key_order(route_id), m.lane, m.seq) owed
        WHERE m.seq = its_seq AND owed.due = held());
END $$;

-- Such a part waits for an operator, as a dead one does, so it fails too and the group does not hang.
-- They are looked for only once one of them is the first part that is open. Returns whether any failed.
CREATE OR REPLACE FUNCTION {schema}.fail_held_parts(its_watch uuid, step integer) RETURNS boolean
LANGUAGE plpgsql {pinned} AS $$
BEGIN
    IF (SELECT is_behind_dead(route, seq) FROM (
        SELECT route, seq FROM watched WHERE watch = its_watch AND ending IS NULL LIMIT 1) first)
    THEN
        UPDATE watched SET ending = 'dead' WHERE ctid = ANY(ARRAY(
            SELECT place FROM (
                SELECT ctid AS place, route, seq FROM watched WHERE watch = its_watch AND ending IS NULL
                LIMIT step FOR UPDATE SKIP LOCKED
            ) open_parts WHERE is_behind_dead(route, seq)));
        RETURN FOUND;
    END IF;
    RETURN false;
END $$;

-- What follows a group. A part that was deleted from the outbox by hand counts as failed.
CREATE OR REPLACE FUNCTION {schema}.then_of(whole {schema}.message_group) RETURNS {schema}.outbox
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    sequel outbox;
BEGIN
    SELECT whole.id, whole.topic, whole.key, whole.dedupe_key, whole.debounce, whole.payload, whole.payload_bytes,
        coalesce(whole.priority, 0), coalesce(whole.deliver_at, clock_timestamp() + whole.delay),
        coalesce(whole.expires_at, clock_timestamp() + whole.expires_in),
        coalesce(whole.headers, '{}') || jsonb_build_object(
            'group-succeeded', whole.succeeded::text, 'group-failed', greatest(whole.size - whole.succeeded, 0)::text)
    INTO sequel.id, sequel.topic, sequel.key, sequel.dedupe_key, sequel.debounce, sequel.payload, sequel.payload_bytes,
        sequel.priority, sequel.deliver_at, sequel.expires_at, sequel.headers;
    RETURN sequel;
END $$;

-- Refuses now a message that the outbox would refuse later, when nobody could be told.
CREATE OR REPLACE FUNCTION {schema}.check_then() RETURNS trigger LANGUAGE plpgsql {pinned} AS $$
DECLARE
    longest message_group := NEW;
BEGIN
    longest.succeeded := 1e9;
    longest.size := 2e9;
    PERFORM obeys_outbox_rules(then_of(longest));
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER check_then BEFORE INSERT ON {schema}.message_group FOR EACH ROW
    WHEN (NEW.topic IS NOT NULL) EXECUTE FUNCTION {schema}.check_then();

-- Looks at the next `step` groups from `at_watch`, which it moves on, to NULL at the end. Whoever deletes
-- a group enqueues its message in the same transaction, so that happens once.
CREATE OR REPLACE FUNCTION {schema}.advance_groups(
    INOUT at_watch uuid, step integer, OUT any_open boolean, OUT ended integer
) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    watches uuid[] := ARRAY(
        SELECT watch FROM message_group WHERE watch >= coalesce(at_watch, '00000000-0000-0000-0000-000000000000')
        ORDER BY watch LIMIT step + 1);
    any_dead boolean := watches <> '{}' AND EXISTS (SELECT FROM dead_letter);
    rows_left integer := 20 * step;
    whole message_group;
    sequel outbox;
    last_part bigint;
    counted integer;
    good integer;
BEGIN
    any_open := watches <> '{}';
    ended := 0;
    FOREACH at_watch IN ARRAY watches[:step] LOOP
        IF has_open_parts(at_watch) THEN
            CONTINUE WHEN NOT any_dead OR (SELECT topic IS NULL FROM message_group WHERE watch = at_watch);
            IF fail_held_parts(at_watch, step) THEN
                RETURN; -- the next call looks again
            END IF;
            CONTINUE;
        END IF;
        SELECT * INTO whole FROM message_group WHERE watch = at_watch FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        last_part := (SELECT part FROM watched WHERE watch = at_watch ORDER BY part OFFSET rows_left LIMIT 1);
        WITH gone AS (
            DELETE FROM watched WHERE watch = at_watch AND part <= coalesce(last_part, (1::bigint << 62))
            RETURNING part, ending
        )
        SELECT coalesce(sum(routes), 0), count(*) FILTER (WHERE is_good) INTO counted, good FROM (
            SELECT count(*) AS routes, bool_and(ending IN ('delivered', 'duplicate')) AS is_good FROM gone GROUP BY part
        ) parts;
        whole.succeeded := whole.succeeded + good;
        IF last_part IS NOT NULL THEN -- the next call counts on
            UPDATE message_group SET succeeded = whole.succeeded WHERE watch = at_watch;
            RETURN;
        END IF;
        DELETE FROM message_group WHERE watch = at_watch;
        IF whole.topic IS NOT NULL THEN
            sequel := then_of(whole);
            INSERT INTO outbox (
                id, topic, key, dedupe_key, debounce, headers, payload, payload_bytes, priority, deliver_at, expires_at)
            VALUES (sequel.id, sequel.topic, sequel.key, sequel.dedupe_key, sequel.debounce, sequel.headers, sequel.payload,
                sequel.payload_bytes, sequel.priority, sequel.deliver_at, sequel.expires_at);
        END IF;
        ended := ended + 1;
        rows_left := greatest(rows_left - counted, 0);
    END LOOP;
    at_watch := watches[step + 1];
END $$;

-- The groups go on being counted, and nothing follows them.
CREATE OR REPLACE FUNCTION {schema}.drop_thens(watches uuid[]) RETURNS bigint LANGUAGE sql {pinned} AS $$
    WITH emptied AS (
        UPDATE {schema}.message_group
        SET topic = NULL, key = NULL, dedupe_key = NULL, debounce = NULL, headers = NULL, payload = NULL, payload_bytes = NULL
        WHERE watch = ANY(watches) AND topic IS NOT NULL RETURNING 1)
    SELECT count(*) FROM emptied
$$;
