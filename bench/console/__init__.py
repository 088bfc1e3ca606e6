"""A benchmark and a demo of ``status`` and the dashboard."""
