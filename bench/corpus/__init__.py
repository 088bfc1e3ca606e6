"""Benchmarks of the commands that read or rewrite a corpus."""
