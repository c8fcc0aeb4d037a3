"""Measures what holds a rank's memory, and frees what cells have replaced."""
