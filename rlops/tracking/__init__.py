"""Everything that imports MLflow.

A job's `tracker` appends events to a `spool` in the run folder. A `sender` process reads them, and its
`delivery` writes them to MLflow through `client`. `fetch` brings a run back. `env_store` catches
what an env logs by itself.

A process applies `destination.mlflow_environment()` before it imports `client`, `delivery` or `models`.
"""
