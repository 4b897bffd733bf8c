"""What the client and the server must agree on. It does no I/O, and is not public."""
