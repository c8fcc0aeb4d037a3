"""Collecting what the ranks print, display and log."""
