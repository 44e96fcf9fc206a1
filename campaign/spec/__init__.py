"""The campaign file, sites and the DAG."""
