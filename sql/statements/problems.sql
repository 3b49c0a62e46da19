-- name: report_problem
SELECT {schema}.report_problem($1, $2, $3, $4, $5, $6, $7);

-- name: clear_problem
SELECT {schema}.clear_problem($1, $2, $3);
