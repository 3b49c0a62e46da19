"""The schema and every statement. This folder is installed as `relay.sql`."""
