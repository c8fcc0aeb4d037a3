"""Buttons beside a view, made of ipywidgets' core widgets."""
