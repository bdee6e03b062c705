"""One HTML page from the history of runs."""
