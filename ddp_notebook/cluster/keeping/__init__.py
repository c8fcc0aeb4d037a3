"""Ranks that outlive their notebook: finding them, saving what the next one needs, attaching."""
