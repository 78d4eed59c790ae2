"""The commands: arguments, the terminal, signals, the process's environment and exit codes."""
