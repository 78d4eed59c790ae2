"""Policies, the stepping loop, and the transitions that it yields. All on arrays, without Ray."""
