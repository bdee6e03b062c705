"""Kubernetes as a launcher: an Indexed Job and a headless Service, sent with kubectl."""
