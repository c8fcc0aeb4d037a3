"""A rank's process: its device, threads, stacks, signals and link to the nanny."""
