"""HTTP: routes, encodings, errors and access. No arithmetic."""
