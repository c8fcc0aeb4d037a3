"""The steps of a training loop: the hooks that see them, their count, and their listeners."""
