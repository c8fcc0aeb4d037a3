"""Runs in the notebook: parses magics, and delegates to `cluster`."""
