"""Operating system services: SQLite, files, the clock, the terminal and child processes."""
