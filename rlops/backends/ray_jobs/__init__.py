"""`cluster=ray`: jobs on a running Ray cluster, through its Jobs API."""
