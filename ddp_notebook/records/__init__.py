"""Plain frozen data that crosses processes."""
