"""Runs a job on this rank, and pauses, observes or aborts it when the notebook asks."""
