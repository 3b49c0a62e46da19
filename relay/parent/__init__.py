"""What the parent does for its workers, on its one connection."""
