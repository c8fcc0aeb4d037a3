"""Runs in each rank: its shell, its group, the side channel, snapshots and repair."""
