-- Customers' webhook endpoints. An application may insert, update and delete rows of `endpoint` itself.
CREATE TABLE {schema}.endpoint (
    id                     uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    route                  text NOT NULL REFERENCES {schema}.route (name) ON UPDATE CASCADE,
    url                    text NOT NULL,
    tenant                 text COLLATE "C", -- NULL takes only the messages that name no tenant
    topics                 text[] NOT NULL DEFAULT '{*}',
    description            text,
    created_at             timestamptz NOT NULL DEFAULT now(),
    disabled_at            timestamptz,
    disabled_reason        text,
    -- The relay keeps the rest.
    likes                  text[] NOT NULL DEFAULT '{}',
    regexes                text[] NOT NULL DEFAULT '{}',
    sealed_secret          bytea, -- NULL until a process that has the encryption key needs it
    sealed_previous_secret bytea,
    previous_secret_until  timestamptz,
    attempts_made          bigint NOT NULL DEFAULT 0,
    last_attempt_at        timestamptz,
    failing_since          timestamptz,
    CONSTRAINT url_is_http_or_https_with_no_password CHECK (url ~* '^https?://[^/?#@\s]+([/?#]\S*)?$'),
    CONSTRAINT url_is_at_most_2048_bytes CHECK (octet_length(url) <= 2048),
    CONSTRAINT tenant_is_1_to_255_bytes CHECK (octet_length(tenant) BETWEEN 1 AND 255),
    CONSTRAINT topics_are_1_to_100_patterns CHECK (
        cardinality(topics) BETWEEN 1 AND 100 AND array_ndims(topics) = 1 AND ('' <> ALL(topics)) IS TRUE
        AND octet_length(array_to_string(topics, '')) <= 8192
    ),
    CONSTRAINT description_is_at_most_1024_bytes CHECK (octet_length(description) <= 1024),
    CONSTRAINT secrets_are_sealed_by_the_relay CHECK (
        substr(sealed_secret, 1, 1) = '\x01' AND substr(sealed_previous_secret, 1, 1) = '\x01'
    )
) WITH (fillfactor = 70);
CREATE INDEX endpoint_audience ON {schema}.endpoint (route, (coalesce(tenant, '')), id);

-- A ring for each endpoint: a new attempt takes the slot of the oldest.
CREATE TABLE {schema}.endpoint_attempt (
    endpoint   uuid NOT NULL REFERENCES {schema}.endpoint ON DELETE CASCADE,
    slot       integer NOT NULL,
    attempt    integer NOT NULL,
    at         timestamptz NOT NULL,
    seconds    float8 NOT NULL,
    message_id uuid NOT NULL,
    status     integer, -- NULL where there was no reply
    topic      text NOT NULL,
    error      text,
    PRIMARY KEY (endpoint, slot)
) WITH (fillfactor = 70);

-- An endpoint's copy of a message has the endpoint for its key, and the message's own key in a header.
CREATE FUNCTION {schema}.endpoint_key(id uuid) RETURNS text LANGUAGE sql IMMUTABLE
RETURN 'endpoint:' || id::text;
CREATE FUNCTION {schema}.original_key(key text, headers jsonb) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN starts_with(key, 'endpoint:') THEN headers ->> 'relay-key' END;

-- For `relay erase`.
CREATE INDEX message_original_key ON {schema}.message (hashtext({schema}.original_key(key, headers)), (seq + 0))
    WHERE is_copy AND {schema}.original_key(key, headers) IS NOT NULL;
