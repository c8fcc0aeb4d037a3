"""The coordinator: the process that owns a cluster's jobs, their recovery, logs and metrics."""
