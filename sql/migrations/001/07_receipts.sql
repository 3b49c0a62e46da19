-- A handler's writes were committed, for this place in the log. Kept only while the message could come again.
CREATE TABLE {schema}.receipt (
    seq   bigint NOT NULL,
    route integer NOT NULL,
    PRIMARY KEY (route, seq)
) WITH (autovacuum_vacuum_scale_factor = 0, autovacuum_vacuum_threshold = 10000, vacuum_truncate = off);
