"""Typed calls to the ranks, and waits that have a deadline or yield to Interrupt."""
