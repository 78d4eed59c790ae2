"""The places where a job runs."""
