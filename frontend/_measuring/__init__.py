"""Checking and timing instances on data made for the purpose, and reporting it."""
