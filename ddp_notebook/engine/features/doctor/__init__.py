"""A rank's part in `%ddp doctor`."""
