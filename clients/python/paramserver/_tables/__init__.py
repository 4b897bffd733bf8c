"""A handle for each kind of table, and the batch."""
