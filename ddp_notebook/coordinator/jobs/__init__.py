"""Running a job: its state machine, and the loop that feeds it what the ranks report."""
