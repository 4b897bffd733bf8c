"""A module for each group of URLs."""
