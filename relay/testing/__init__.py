"""Tools for testing applications and destinations."""
