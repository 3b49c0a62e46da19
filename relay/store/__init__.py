"""The only package that talks to PostgreSQL on the relay's own connections."""
