"""Acting and sampling on arrays."""
