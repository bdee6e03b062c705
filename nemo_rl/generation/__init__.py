"""The engines that sample responses."""
