"""Through Globus: Compute starts and steers a campaign from afar, and Transfer moves its artifacts."""
