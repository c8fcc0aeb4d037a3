"""Runs in the notebook: placement, launch, supervision, recovery and transfer."""
