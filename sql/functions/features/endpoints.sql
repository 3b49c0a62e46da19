-- Customers' endpoints. A route with `to = "endpoints:"` puts a copy of each message in the outbox for
-- every endpoint that wants it. The copies belong to a second route, on which each endpoint is one key.

CREATE OR REPLACE FUNCTION {schema}.delivery_route(route_name text) RETURNS integer LANGUAGE sql STABLE
RETURN (SELECT id FROM {schema}.route WHERE name = route_name || '-delivery');

-- The tenant that a message names: '' for none. NULL, which no endpoint has, if it is blank or in doubt.
CREATE OR REPLACE FUNCTION {schema}.tenant_of(headers jsonb) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (
        SELECT CASE count(DISTINCT value) WHEN 0 THEN '' WHEN 1 THEN nullif(min(value), '') END
        FROM jsonb_each_text(headers) WHERE lower(key) = 'tenant');
END $$;

-- The endpoints' copies, in the log, of a key's messages. The planner inlines it.
CREATE OR REPLACE FUNCTION {schema}.endpoint_copies(its_key text) RETURNS SETOF {schema}.message
LANGUAGE sql STABLE AS $$
    SELECT * FROM {schema}.message m
    WHERE m.is_copy AND hashtext({schema}.original_key(m.key, m.headers)) = hashtext($1)
        AND {schema}.original_key(m.key, m.headers) = $1
$$;

-- Copies each message for the endpoint in the same place of the other array, in that order.
CREATE OR REPLACE FUNCTION {schema}.copy_for_endpoints(route_name text, seqs bigint[], endpoints uuid[])
RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    delivery integer := delivery_route(route_name);
BEGIN
    -- Without a route of their own, the copies would go to every route.
    IF delivery IS NULL THEN
        RAISE 'route %-delivery is not registered', route_name;
    END IF;
    INSERT INTO outbox (created_at, id, only_route, topic, key, headers, payload, payload_bytes)
    SELECT created_at, id, delivery, topic, endpoint_key(endpoint),
        -- A producer's headers are for its own systems, and stay behind.
        jsonb_strip_nulls(jsonb_build_object(
            'relay-key', key,
            'traceparent', left(headers ->> 'traceparent', 255),
            'content-type', (
                SELECT left(min(h.value), 255) FROM jsonb_each_text(headers) h WHERE lower(h.key) = 'content-type'))),
        payload, payload_bytes
    FROM unnest(seqs, endpoints) WITH ORDINALITY pair(seq, endpoint, n) JOIN message USING (seq) ORDER BY n;
END $$;

-- One step of fanning messages out: at most `step` copies, or about 8 MB. The first message has already
-- gone to the endpoints up to `at_endpoint`, which is moved on. `done` messages are now complete, and
-- `untenanted` lists the topics of those that named no tenant and so reached nobody.
CREATE OR REPLACE FUNCTION {schema}.fan_out(
    route_name text, seqs bigint[], step integer, INOUT at_endpoint uuid, OUT done integer, OUT untenanted text[]
) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    bytes_left bigint := 8e6;
    its record;
    room integer;
    audience uuid[];
    pair_seqs bigint[];
    pair_endpoints uuid[];
BEGIN
    done := 0;
    WHILE done < cardinality(seqs) AND step > 0 AND bytes_left > 0 LOOP
        SELECT seq, topic, size, tenant_of(headers) AS tenant INTO its FROM message WHERE seq = seqs[done + 1];
        room := least(step, bytes_left / its.size + 1);
        audience := ARRAY(
            SELECT id FROM endpoint
            WHERE route = route_name AND coalesce(tenant, '') = its.tenant COLLATE "C"
                AND id >= coalesce(at_endpoint, '00000000-0000-0000-0000-000000000000')
                AND id IS DISTINCT FROM at_endpoint AND disabled_at IS NULL AND matches(its.topic, likes, regexes)
            ORDER BY id LIMIT room);
        pair_seqs := pair_seqs || array_fill(its.seq, ARRAY[cardinality(audience)]);
        pair_endpoints := pair_endpoints || audience;
        IF audience = '{}' AND at_endpoint IS NULL AND its.seq IS NOT NULL AND coalesce(its.tenant, '') = '' THEN
            untenanted := untenanted || its.topic;
        END IF;
        at_endpoint := audience[room];
        EXIT WHEN at_endpoint IS NOT NULL;
        done := done + 1;
        step := step - cardinality(audience);
        bytes_left := bytes_left - cardinality(audience) * coalesce(its.size, 0)::bigint;
    END LOOP;
    IF cardinality(pair_seqs) > 0 THEN
        PERFORM copy_for_endpoints(route_name, pair_seqs, pair_endpoints);
    END IF;
END $$;

-- The history that an endpoint would be sent today, less what it is still owed or has as dead letters.
CREATE OR REPLACE FUNCTION {schema}.endpoint_history(endpoint_id uuid, after_seq bigint, upto bigint)
RETURNS SETOF bigint LANGUAGE plpgsql STABLE {pinned} AS $$
DECLARE
    e endpoint := (SELECT endpoint FROM endpoint WHERE id = endpoint_id);
    fanning integer := (SELECT id FROM route WHERE name = e.route);
    delivery integer := delivery_route(e.route);
BEGIN
    RETURN QUERY
    SELECT m.seq FROM replayable(fanning, after_seq, upto, 0, e.likes, e.regexes, NULL) m
    WHERE tenant_of(m.headers) = coalesce(e.tenant, '') AND m.id NOT IN (
        SELECT owed.id FROM run r, messages_of(r.route, r.lane, r.first_seq, r.last_seq) owed
        WHERE r.route = delivery AND r.lane = lane_of(endpoint_key(e.id))
        UNION ALL
        SELECT id FROM dead_letter WHERE route = delivery AND key = endpoint_key(e.id))
    ORDER BY m.seq;
END $$;

-- Copies one stretch of that history, and moves `at_seq` on. It is NULL when there is no more.
CREATE OR REPLACE FUNCTION {schema}.endpoint_replay_step(
    endpoint_id uuid, INOUT at_seq bigint, upto bigint, OUT copied integer
) LANGUAGE plpgsql {pinned} AS $$
DECLARE
    stop bigint;
    seqs bigint[];
BEGIN
    PERFORM lock_for_operator();
    stop := stretch_end(at_seq, upto, 5000);
    seqs := ARRAY(SELECT endpoint_history(endpoint_id, at_seq, stop));
    copied := cardinality(seqs);
    PERFORM copy_for_endpoints(route, seqs, array_fill(id, ARRAY[copied])) FROM endpoint WHERE id = endpoint_id;
    at_seq := nullif(stop, upto);
END $$;

-- Records a JSON array of attempts, oldest first. It waits for no lock, since an application's open
-- transaction may hold one, and returns the endpoints that it had to pass over.
CREATE OR REPLACE FUNCTION {schema}.record_attempts(attempts json, kept integer) RETURNS text[]
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    named uuid[] := ARRAY(SELECT DISTINCT endpoint FROM json_to_recordset(attempts) AS (endpoint uuid));
    mine uuid[] := ARRAY(SELECT id FROM endpoint WHERE id = ANY(named) FOR NO KEY UPDATE SKIP LOCKED);
    made record;
    its_slot integer;
BEGIN
    FOR made IN
        SELECT *, moment - make_interval(secs => ago) AS at FROM json_to_recordset(attempts) AS (
            endpoint uuid, message_id uuid, topic text, attempt integer, ago float8, seconds float8,
            status integer, error text)
        WHERE endpoint IN (SELECT unnest(mine))
    LOOP
        UPDATE endpoint SET attempts_made = attempts_made + 1, last_attempt_at = greatest(last_attempt_at, made.at),
            failing_since = CASE
                WHEN made.at < last_attempt_at THEN failing_since -- another worker has told of a later one
                WHEN made.error IS NOT NULL THEN coalesce(failing_since, made.at) END
        WHERE id = made.endpoint RETURNING attempts_made % kept INTO its_slot;
        INSERT INTO endpoint_attempt VALUES (
            made.endpoint, its_slot, made.attempt, made.at, made.seconds, made.message_id, made.status, made.topic,
            made.error)
        ON CONFLICT (endpoint, slot) DO UPDATE SET attempt = excluded.attempt, at = excluded.at,
            seconds = excluded.seconds, message_id = excluded.message_id, status = excluded.status,
            topic = excluded.topic, error = excluded.error;
    END LOOP;
    RETURN ARRAY(SELECT id::text FROM endpoint WHERE id = ANY(ARRAY(SELECT unnest(named) EXCEPT SELECT unnest(mine))));
END $$;

-- Ends an endpoint's back-off, and retries or discards its dead letters. With `fence`, whatever a worker
-- is about to say of it is void: that worker may have seen it disabled.
CREATE OR REPLACE FUNCTION {schema}.release_endpoint(e {schema}.endpoint, retry boolean, fence boolean)
RETURNS void LANGUAGE plpgsql {pinned} AS $$
DECLARE
    delivery integer := delivery_route(e.route);
    its_key text := endpoint_key(e.id);
BEGIN
    IF NOT EXISTS (SELECT FROM run WHERE route = delivery AND lane = lane_of(its_key))
        AND NOT EXISTS (SELECT FROM dead_letter WHERE route = delivery AND key = its_key) THEN
        RETURN;
    END IF;
    PERFORM lock_for_operator();
    UPDATE run SET worker = NULL, token = NULL, claimed = 0, due = clock_timestamp(), attempts = 0
    WHERE route = delivery AND lane = lane_of(its_key) AND due < 'infinity' AND (fence OR worker IS NULL);
    PERFORM resolve_dead(array_agg(route), array_agg(seq), retry) FROM dead_letter
    WHERE route = delivery AND key = its_key;
END $$;

-- The triggers run as their owner, so that an application's role needs rights on `endpoint` alone.
CREATE OR REPLACE FUNCTION {schema}.prepare_endpoint() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER {scanning} AS $$
BEGIN
    IF TG_OP = 'UPDATE' AND (NEW.id, NEW.tenant) IS DISTINCT FROM (OLD.id, OLD.tenant) THEN
        RAISE check_violation USING MESSAGE =
            'an endpoint keeps its id and tenant, since its backlog is that tenant''s. Add another endpoint';
    END IF;
    IF delivery_route(NEW.route) IS NULL AND TG_OP = 'INSERT' THEN
        RAISE check_violation USING MESSAGE = format(
            'route %s does not deliver to endpoints. Give it to = "endpoints:" and run relay migrate', NEW.route);
    END IF;
    NEW.likes := as_likes(NEW.topics);
    NEW.regexes := as_regexes(NEW.topics);
    -- Compiling a bad pattern must fail here, and not in every later fan-out.
    PERFORM '' ~ regex FROM unnest(NEW.regexes) regex;
    IF OLD.disabled_at IS NOT NULL AND NEW.disabled_at IS NULL THEN
        NEW.disabled_reason := NULL;
        NEW.failing_since := NULL;
        NEW.last_attempt_at := clock_timestamp(); -- so that a failure recorded late does not count
    END IF;
    RETURN NEW;
END $$;
CREATE OR REPLACE TRIGGER prepare_endpoint
    BEFORE INSERT OR UPDATE OF id, tenant, topics, likes, regexes, disabled_at ON {schema}.endpoint
    FOR EACH ROW EXECUTE FUNCTION {schema}.prepare_endpoint();

CREATE OR REPLACE FUNCTION {schema}.follow_endpoint() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER {scanning} AS $$
BEGIN
    IF TG_OP = 'DELETE' THEN
        PERFORM release_endpoint(OLD, retry => false, fence => true);
    ELSIF NEW.disabled_at IS NULL AND (OLD.disabled_at IS NOT NULL OR NEW.url <> OLD.url) THEN
        PERFORM release_endpoint(NEW, retry => true, fence => OLD.disabled_at IS NOT NULL);
    END IF;
    RETURN NULL;
END $$;
-- Deferred, because intake would wait behind a run that an application's open transaction had locked.
DROP TRIGGER IF EXISTS follow_endpoint ON {schema}.endpoint;
CREATE CONSTRAINT TRIGGER follow_endpoint AFTER DELETE OR UPDATE OF disabled_at, url ON {schema}.endpoint
    INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION {schema}.follow_endpoint();
REVOKE EXECUTE ON FUNCTION {schema}.prepare_endpoint, {schema}.follow_endpoint FROM PUBLIC;
