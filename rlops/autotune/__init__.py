"""`parallel=auto`, and advice on what would be quicker."""
