"""Keeping the state that a cell began with, so that `--retries` can begin from it again."""
