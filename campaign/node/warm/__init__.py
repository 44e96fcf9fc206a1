"""Warm restarts: a rank's shim has it forked from a parent that has done the imports."""
