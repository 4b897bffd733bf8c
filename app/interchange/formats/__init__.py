"""A module for each file format. Readers raise ValueError, and the caller names the file."""
