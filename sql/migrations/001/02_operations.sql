-- An index on the log's ids would cost intake a tenth of its speed. This stands in for one: a row for
-- each full block of 8,192 positions, written well after intake, that says which blocks are worth reading.
CREATE TABLE {schema}.log_summary (
    block      bigint PRIMARY KEY, -- seq >> 13
    rest_until timestamptz NOT NULL, -- while intake is busy, the next block waits for this
    ids        integer[] NOT NULL, -- their hashes
    topics     text[] -- NULL where there are too many to list
);
ALTER TABLE {schema}.log_summary ALTER ids SET STORAGE EXTERNAL; -- hashes do not compress
