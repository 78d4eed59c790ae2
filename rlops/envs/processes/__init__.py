"""A worker's slots, spread over other processes."""
