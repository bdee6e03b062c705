"""Starting the policy and the engines, and keeping their weights in sync, for training, evaluation and the server."""
