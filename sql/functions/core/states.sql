-- Names for the states that signs and special values encode. The planner inlines them all.

-- A run in a negative lane holds one key's messages. Any other is a range, whose lane is its last seq.
CREATE OR REPLACE FUNCTION {schema}.is_key(lane bigint) RETURNS boolean LANGUAGE sql IMMUTABLE RETURN lane < 0;

CREATE OR REPLACE FUNCTION {schema}.is_range(lane bigint) RETURNS boolean LANGUAGE sql IMMUTABLE RETURN lane >= 0;

CREATE OR REPLACE FUNCTION {schema}.lane_of(key text) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN hashtextextended(key COLLATE "C", 0) | (1::bigint << 63);

-- For `outbox.lane`: the key is ordered only among messages with the same scope. All of a key's lanes share
-- their high bits, by which `lanes_of` finds them.
CREATE OR REPLACE FUNCTION {schema}.scoped_lane(key text, scope text) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN {schema}.lane_of(key) # (hashtext(scope COLLATE "C") & 65535);

-- The lane of an outbox row; NULL if it has no key.
CREATE OR REPLACE FUNCTION {schema}.lane_for(key text, given_lane bigint) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN CASE WHEN key IS NOT NULL THEN coalesce(given_lane | (1::bigint << 63), {schema}.lane_of(key)) END;

-- The `due` of a run whose first message is a dead letter that holds its key.
CREATE OR REPLACE FUNCTION {schema}.held() RETURNS timestamptz LANGUAGE sql IMMUTABLE RETURN timestamptz 'infinity';

-- A message's `routes` has a route's plain id where a range has the message, or one of these two.
CREATE OR REPLACE FUNCTION {schema}.in_key_order(route_id integer) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN -route_id;

CREATE OR REPLACE FUNCTION {schema}.withdrawn_from(route_id integer) RETURNS integer LANGUAGE sql IMMUTABLE
RETURN route_id + (1 << 30);

CREATE OR REPLACE FUNCTION {schema}.is_unrouted(routes integer[]) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN routes = '{}';

-- Stands for the route of a message that has none.
CREATE OR REPLACE FUNCTION {schema}.no_route() RETURNS integer LANGUAGE sql IMMUTABLE RETURN 0;

-- An outbox row was delayed, though it may since have come due.
CREATE OR REPLACE FUNCTION {schema}.is_delayed(deliver_at timestamptz, created_at timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN deliver_at > created_at;

CREATE OR REPLACE FUNCTION {schema}.is_prompt(deliver_at timestamptz, created_at timestamptz) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN deliver_at IS NULL OR deliver_at <= created_at;

-- A run's first message was in flight at two deaths, so only a spare worker takes it.
CREATE OR REPLACE FUNCTION {schema}.is_suspect(suspicion smallint) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN suspicion >= 2;

-- Whose message it is; '' for nobody's. A name too long for an index is replaced by its hash.
CREATE OR REPLACE FUNCTION {schema}.tenant_in(headers jsonb) RETURNS text LANGUAGE sql STABLE
RETURN CASE WHEN headers IS NULL THEN ''
    WHEN octet_length(coalesce(headers ->> 'tenant', headers ->> 'Tenant')) > 255
    THEN encode(sha256(convert_to(coalesce(headers ->> 'tenant', headers ->> 'Tenant'), 'UTF8')), 'hex')
    ELSE coalesce(headers ->> 'tenant', headers ->> 'Tenant', '') END COLLATE "C";

-- Whether work with this priority and tenant is claimed by ticket. See turns.sql.
CREATE OR REPLACE FUNCTION {schema}.needs_ticket(priority integer, tenant text) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN priority <> 0 OR tenant <> '';

-- The same for a message, told sooner than its tenant can be read.
CREATE OR REPLACE FUNCTION {schema}.may_need_ticket(priority integer, headers jsonb) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN priority <> 0 OR headers ? 'tenant' OR headers ? 'Tenant';
