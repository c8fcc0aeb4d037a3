"""Trial runs of a user's step, for `check` and `tune`, and the reading of a profile."""
