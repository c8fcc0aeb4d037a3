"""After a fault: aborting collectives, forming the group again, repairing training state."""
