"""Scoring, comparing and exporting saved policies."""
