"""The env that each choice of the env group runs when the user names none."""
