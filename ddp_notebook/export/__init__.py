"""Runs in the notebook: writes the cells that ran as a torchrun script."""
