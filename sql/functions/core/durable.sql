-- For a transaction whose commit someone else will rely on, such as a later settle or a broker's
-- acknowledgement. With synchronous_commit = off, a crash could undo it after it was reported.
CREATE OR REPLACE FUNCTION {schema}.commit_durably() RETURNS text LANGUAGE sql
RETURN CASE WHEN current_setting('synchronous_commit') = 'off' THEN set_config('synchronous_commit', 'on', true) END;
