"""Moving the policy's weights into the engines, and proving that they arrived."""
