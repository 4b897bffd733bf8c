"""Sparse rows that are kept in files, with the most used ones in memory."""
