"""What runs inside the sandbox, on its own Python (3.10 or later) and with the standard library alone."""
