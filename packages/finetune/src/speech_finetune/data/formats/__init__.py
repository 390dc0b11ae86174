"""Each kind of data file. Only this package knows their field names."""
