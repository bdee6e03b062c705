"""Generation: the inference engines that sample responses, and the routing of requests to them."""
