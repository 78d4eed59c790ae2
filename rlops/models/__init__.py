"""Networks, and a run's policies as plain data."""
