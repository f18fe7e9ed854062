"""Timing candidates on worker processes, and storing the winners."""
