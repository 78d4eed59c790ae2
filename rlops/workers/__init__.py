"""Sampling workers, their group, the shared model, and where learners live."""
