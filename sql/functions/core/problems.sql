-- Reporting what is stopped or being dropped. `relay/store/problems.py` does so for a process.

-- The problem is shown for `seconds`, unless it is reported again or cleared.
CREATE OR REPLACE FUNCTION {schema}.report_problem(
    its_subject text, its_cause text, its_fix text, seconds float8 DEFAULT 30,
    its_host text DEFAULT '', its_pid integer DEFAULT 0, stops boolean DEFAULT false
) RETURNS void LANGUAGE plpgsql {scanning} AS $$
BEGIN
    INSERT INTO problem AS p (subject, host, pid, cause, fix, stops_host, expires_at)
    VALUES (left(its_subject, 300), its_host, its_pid, left(its_cause, 1000), left(its_fix, 1000), stops,
        clock_timestamp() + make_interval(secs => seconds))
    ON CONFLICT (subject, host, pid) DO UPDATE SET cause = excluded.cause, fix = excluded.fix,
        stops_host = excluded.stops_host, expires_at = excluded.expires_at,
        since = CASE WHEN p.expires_at > now() THEN p.since ELSE now() END;
END $$;

CREATE OR REPLACE FUNCTION {schema}.clear_problem(its_subject text, its_host text DEFAULT '', its_pid integer DEFAULT 0)
RETURNS void LANGUAGE plpgsql {scanning} AS $$
BEGIN
    DELETE FROM problem WHERE subject = left(its_subject, 300) AND host = its_host AND pid = its_pid;
END $$;
