"""`save` and `load`. docs/checkpoints.md describes the format."""
