"""What to prepare, which tasks to run and what their output means. No I/O on nodes."""
