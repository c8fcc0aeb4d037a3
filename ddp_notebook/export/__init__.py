"""Runs in the notebook: remembers the cells that ran, and writes them as a torchrun script."""
