"""Child processes, and how they are watched and restarted. It knows nothing of RL."""
