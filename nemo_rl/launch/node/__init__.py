"""`nemo-rl node`: Ray on each node of a gang, and the command on rank 0, which decides how all of them exit."""
