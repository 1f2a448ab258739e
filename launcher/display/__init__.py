"""Events and records in, text out."""
