"""Long training campaigns as chains of scheduler jobs that recover by themselves."""
