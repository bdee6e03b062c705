"""What follows from a recipe and its model, before anything starts."""
