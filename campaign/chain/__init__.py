"""A job's life: take the lease, queue the successor, advance the DAG, stop."""
