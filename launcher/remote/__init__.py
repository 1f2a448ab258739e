"""One node: run a command, move a file, keep a detached task and read its log."""
