"""Training state: finding it, comparing it, and reading and writing each type of it."""
