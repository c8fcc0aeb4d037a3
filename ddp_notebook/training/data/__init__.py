"""Gives each rank its share of a dataset, and knows how far a pass has come."""
