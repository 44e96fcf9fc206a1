"""The queue: keeping one chain of jobs for each stage that is ready, and none for the rest."""
