"""Measures what holds a rank's memory, and its pace while it trains."""
