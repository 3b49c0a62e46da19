-- Schedules that are added, paused and fired at run time, or that pass over a time.
ALTER TABLE {schema}.schedule
    ALTER next_at DROP NOT NULL, -- NULL until a host has read a definition that SQL added
    ADD definition jsonb, -- only of one that was added at run time, which any host fires
    ADD stored     boolean GENERATED ALWAYS AS (definition IS NOT NULL) STORED,
    ADD fault      text, -- why hosts cannot use that definition
    ADD paused     boolean NOT NULL DEFAULT false,
    ADD asked_at   timestamptz, -- it is to fire once outside its times
    ADD watch      uuid, -- of its last message, if the next must not overlap it
    ADD skipped    bigint NOT NULL DEFAULT 0;
CREATE INDEX schedule_stored ON {schema}.schedule (least(coalesce(next_at, seen_at), asked_at))
    WHERE stored AND fault IS NULL;
CREATE INDEX schedule_faulty ON {schema}.schedule (name) WHERE fault IS NOT NULL;
CREATE INDEX schedule_declared ON {schema}.schedule (name) WHERE NOT stored;
