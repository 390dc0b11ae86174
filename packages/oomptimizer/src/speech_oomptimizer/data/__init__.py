"""From the lengths in a corpus to bins, and from a profile to batches."""
