-- The definition that is in effect, whole. A feature reads its own keys from it.
ALTER TABLE {schema}.route ADD COLUMN definition jsonb NOT NULL DEFAULT '{}';
