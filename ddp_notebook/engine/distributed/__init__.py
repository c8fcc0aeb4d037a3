"""A rank's process groups and collectives: forming, recording and aborting them."""
