"""Starting and ending the agents, ipyparallel's controller and the ranks."""
