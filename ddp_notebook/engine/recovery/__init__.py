"""Keeps training state through a fault: its progress, summaries, rollback and new groups."""
