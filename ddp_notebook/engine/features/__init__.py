"""A rank's part in the commands and flags that are not recovery."""
