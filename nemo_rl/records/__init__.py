"""What flows between the parts."""
