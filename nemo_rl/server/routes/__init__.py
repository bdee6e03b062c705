"""The SDK's routes under /api/v1. A route refuses at once what it can, and leaves the work to a future."""
