"""The job: its loop, checkpoints and watchdog."""
