"""Starts, calls, watches and restarts child processes and Ray actors. It knows nothing of RL.

`Child` is the one way to start a process, `StallClock` to tell a hang, and `RestartBudget` to restart.
"""
