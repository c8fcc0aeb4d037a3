"""Sending variables to the notebook, to other ranks and to child processes."""
