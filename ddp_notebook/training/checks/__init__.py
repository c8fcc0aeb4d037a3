"""Trial runs of a user's step, for `check`, `tune` and `find_batch_size`, and reading a profile."""
