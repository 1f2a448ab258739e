"""Any shell command, run on every node."""
