"""The part of the frontier that a worker holds in memory: its leased hosts and their URLs."""
