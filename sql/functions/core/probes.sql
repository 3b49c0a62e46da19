-- Which run to probe with, on a route whose every key fails. NULL leaves it to an ordinary claim.
--
-- That would take the oldest message, and so work through a run of bad ones before it met a good one, and
-- through every first attempt before it met a retry. This looks at the back of the line instead, for the
-- retry that has used the fewest attempts, or else for the newest message that has not been tried.
CREATE OR REPLACE FUNCTION {schema}.probe_lane(route_id integer, wants_retry boolean) RETURNS bigint
LANGUAGE plpgsql {pinned} AS $$
DECLARE
    its_epoch integer := (SELECT epoch FROM route WHERE id = route_id);
    chosen record;
BEGIN
    SELECT * INTO chosen FROM (
        SELECT ctid AS place, lane, size, due, attempts, priority, tenant FROM run
        WHERE route = route_id AND epoch = its_epoch AND NOT is_suspect(suspicion) AND due <= now() AND worker IS NULL
        ORDER BY priority DESC, tenant DESC, due DESC LIMIT 1000
    ) last ORDER BY (attempts > 0) = wants_retry DESC, attempts, due DESC LIMIT 1;
    -- Where tenants take turns, an ordinary claim already moves on to another's message.
    IF NOT FOUND OR NOT wants_retry AND (chosen.tenant <> '' OR chosen.priority <> 0) THEN
        RETURN NULL;
    END IF;
    IF NOT is_key(chosen.lane) AND chosen.size > 1 THEN -- its last message keeps the lane
        PERFORM cut(place, size - 1) FROM (
            SELECT ctid AS place, size FROM run WHERE ctid = chosen.place AND worker IS NULL FOR UPDATE SKIP LOCKED) whole;
    END IF;
    RETURN chosen.lane;
END $$;
