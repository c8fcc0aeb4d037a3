"""Finds NaNs and infinities: in the weights after a cell, and under `--finite` in each step."""
