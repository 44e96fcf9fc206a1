"""Globus support: Compute starts and controls a campaign from afar, and Transfer moves artifacts."""
