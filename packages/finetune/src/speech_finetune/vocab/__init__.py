"""Text, units and characters, to ids and back."""
