"""Test suites: their scripts, checks and runs."""
