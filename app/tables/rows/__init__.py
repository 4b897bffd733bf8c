"""Rows found by id, without a Python object for each. The compiled code lives here."""
