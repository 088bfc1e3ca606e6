"""Inspect and control a job from outside its workers, on any frontier back end."""
