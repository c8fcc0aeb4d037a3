"""Chooses where `wrap` cuts a graph, compiles the splits, and lines the buckets up with them."""
