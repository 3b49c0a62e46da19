-- Hosts of version 1 cannot run on this one. See also functions/maintenance/older_hosts.sql.
UPDATE {schema}.schema_version SET oldest_reader = 2;

-- The functions that `relay migrate` has installed. No OID is kept, so a copy of the database is as good.
CREATE TABLE {schema}.schema_function (
    name      text,
    arguments smallint, -- how many
    signature text, -- a digest of the arguments and result, as the source has them
    body      bytea, -- a digest of the body, as the catalog has it
    release   text, -- a digest of all the release's functions
    PRIMARY KEY (name, arguments)
);

-- Version 1 kept no record. With no digests, these are all dropped.
INSERT INTO {schema}.schema_function (name, arguments) VALUES
    ('allowed', 2), ('append', 4), ('as_likes', 1), ('as_regexes', 1), ('await_intake', 0), ('backlog', 2),
    ('beat', 3), ('bury', 1), ('catch_up', 1), ('claim', 7), ('claim_route', 6), ('copy_for_endpoints', 3),
    ('count_runs', 2), ('count_unowned', 1), ('cut', 2), ('dead_matching', 8), ('delete_delivered', 2),
    ('delivery_route', 1), ('describe_routes', 1), ('drop_copies', 1), ('drop_duplicates', 2), ('end_of_first', 2),
    ('endpoint_copies', 1), ('endpoint_history', 3), ('endpoint_replay_step', 3), ('erase_step', 4), ('evict', 5),
    ('exchange', 11), ('fall_in_behind', 3), ('fan_out', 4), ('find_table', 1), ('follow_endpoint', 0),
    ('has_receipt', 2), ('has_rows', 1), ('intake', 3), ('is_crowded', 2), ('is_owed', 2), ('is_served', 1),
    ('join_relay', 8), ('lane_of', 1), ('last_position', 0), ('lock_for_operator', 0), ('lock_key', 1),
    ('lock_runs_of', 1), ('lone_before', 6), ('lone_lanes', 1), ('matches', 3), ('messages_of', 4),
    ('names_task', 3), ('next_due', 2), ('next_rows', 3), ('next_suspects', 1), ('outbox_rows', 0), ('poll', 1),
    ('prepare_endpoint', 0), ('prune', 4), ('prune_receipts', 3), ('purge_short_runs', 4), ('purge_step', 5),
    ('raise_floor', 0), ('range_starts', 2), ('read', 2), ('ready_rows', 0), ('receive', 3), ('record_attempts', 2),
    ('record_traffic', 2), ('refresh_routes', 0), ('refuse_commit', 0), ('register', 2), ('release', 2),
    ('release_endpoint', 3), ('remove_step', 2), ('rename_route', 2), ('renew_epoch', 2), ('replay_step', 8),
    ('replayable', 7), ('resolve_dead', 3), ('run_owing', 3), ('runs_of', 2), ('search_log', 6), ('seq_before', 1),
    ('seqs_of', 1), ('settle', 9), ('shrink', 2), ('single_out', 2), ('skip_first', 1), ('stretch_end', 3),
    ('summarise_log', 1), ('take_receipt', 4), ('takes', 3), ('tenant_of', 1), ('tidy', 1), ('unfinished', 1),
    ('unpack', 1), ('unspent_since', 1), ('unsummarised', 0), ('withdraw', 2);
