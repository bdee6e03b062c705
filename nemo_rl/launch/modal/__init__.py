"""Jobs as Modal functions. Only `settings` is imported without the modal package."""
