"""A batch system for one machine, with no daemon: each job has a runner process."""
