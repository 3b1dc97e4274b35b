"""What Postgres as a source and Postgres as a destination share."""
