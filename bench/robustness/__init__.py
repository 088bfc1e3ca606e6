"""Checks of correctness under kills, backups, faulty servers and malformed input."""
