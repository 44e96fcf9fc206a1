"""What `run` and `branch` write: plans, frozen source and secured inputs. Runs on the login node."""
