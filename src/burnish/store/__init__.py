"""What earlier runs found, kept in SQLite under `BURNISH_HOME`."""
