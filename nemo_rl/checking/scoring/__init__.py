"""`nemo-rl score`: a recipe's rewards on golds, typed responses and logged samples, with no model."""
