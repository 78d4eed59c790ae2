"""Writes a run's policies as files that need no rlops."""

from rlops.evaluation.exporting import write_policies

__all__ = ["write_policies"]
