"""Serves the notebook while a job is running: in a pause between two steps, or only to read."""
