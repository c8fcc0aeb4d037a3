"""What is known of a DDP wrapper: its settings, splits, compiled code and line of source."""
