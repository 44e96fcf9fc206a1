"""What runs on a job's first node: it takes over the stage and launches attempts until it must leave."""
