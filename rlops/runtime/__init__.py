"""Workers, their processes and their watchdog, the model server, and autotuning."""
