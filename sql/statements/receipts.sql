-- What relay/transactions asks.

-- name: receipts_begin
BEGIN ISOLATION LEVEL READ COMMITTED; SELECT {schema}.take_receipts({arguments});

-- name: receipts_commit
CLOSE relay_commits; COMMIT;

-- name: receipts_prune
SELECT * FROM {schema}.prune_receipts($1, $2, $3);
