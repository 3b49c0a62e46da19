-- What `relay status` and the dashboard read. No delivery depends on any of it.

-- A route that has failed an attempt, and delivered nothing since.
CREATE TABLE {schema}.route_failing (
    route integer PRIMARY KEY,
    since timestamptz NOT NULL
);

-- The workers that have ended lately, on all hosts.
CREATE TABLE {schema}.worker_exit (
    worker  text COLLATE "C" PRIMARY KEY,
    at      timestamptz NOT NULL DEFAULT now(),
    host    text NOT NULL,
    pid     integer NOT NULL,
    cause   text NOT NULL, -- stopped, crashed or stuck
    detail  text NOT NULL,
    in_hand integer NOT NULL, -- how many messages it had started
    first_in_hand jsonb NOT NULL -- a few of them, as [{"route": name, "id": message id}]
);
