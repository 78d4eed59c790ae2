"""Tries a user's env through the adapters that training uses, and says what is wrong with it."""
