"""A whole run on a corpus that ships with the package."""
