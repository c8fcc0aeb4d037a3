"""Runs wherever a model trains: on a rank, under torchrun or in one plain process."""
