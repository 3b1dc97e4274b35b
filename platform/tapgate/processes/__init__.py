"""A tap or a target as a child process: its install, its secrets, its log and its end."""
