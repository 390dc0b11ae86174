"""Running one measured training step."""
