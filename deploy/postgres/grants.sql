-- Run after the first `relay migrate`, as the role that ran it. Run it again after an upgrade.
GRANT USAGE ON SCHEMA relay TO relay_producer, relay_host, relay_reader, relay_autoscaler;

-- Enqueues, and reads only ids, for INSERT ... RETURNING id. The other columns would let it pick a route.
GRANT INSERT (
    id, topic, key, dedupe_key, headers, payload, payload_bytes, deliver_at, priority, expires_at, debounce, watch
), SELECT (id) ON relay.outbox TO relay_producer;
GRANT INSERT ON relay.message_group TO relay_producer;

-- A producer that also calls `result`, `cancel` and `replace`. It sees payloads.
GRANT SELECT ON relay.outbox, relay.message, relay.log_summary, relay.run, relay.route, relay.reserved_prefix,
    relay.dead_letter, relay.job, relay.message_group, relay.cancellation, relay.dropped, relay.watched,
    relay.attempt, relay.dedupe, relay.outbox_floor, relay.large_payload TO relay_job_client;
GRANT SELECT ON SEQUENCE relay.last_seq TO relay_job_client;
GRANT UPDATE, DELETE ON relay.outbox, relay.message_group TO relay_job_client;
GRANT INSERT ON relay.cancellation, relay.dropped, relay.dropped_payload, relay.drop_count, relay.watched
    TO relay_job_client;

-- `relay run`, and the commands that change something. It cannot change the schema.
GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA relay TO relay_host;
GRANT SELECT, UPDATE ON ALL SEQUENCES IN SCHEMA relay TO relay_host;
ALTER DEFAULT PRIVILEGES IN SCHEMA relay GRANT SELECT, INSERT, UPDATE, DELETE ON TABLES TO relay_host;
ALTER DEFAULT PRIVILEGES IN SCHEMA relay GRANT SELECT, UPDATE ON SEQUENCES TO relay_host;
REVOKE INSERT, UPDATE, DELETE ON relay.schema_version, relay.schema_function, relay.reserved_prefix FROM relay_host;

-- The commands that only report. It sees payloads.
GRANT SELECT ON ALL TABLES IN SCHEMA relay TO relay_reader;
GRANT SELECT ON ALL SEQUENCES IN SCHEMA relay TO relay_reader;
ALTER DEFAULT PRIVILEGES IN SCHEMA relay GRANT SELECT ON TABLES TO relay_reader;
ALTER DEFAULT PRIVILEGES IN SCHEMA relay GRANT SELECT ON SEQUENCES TO relay_reader;

-- Counts and ages, and no payloads.
GRANT SELECT ON relay.backlog TO relay_autoscaler;
