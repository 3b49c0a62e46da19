-- A destination has asked for a rest, and no host claims from the route before this time.
ALTER TABLE {schema}.route ADD slowed_until timestamptz;
