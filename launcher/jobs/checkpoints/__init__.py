"""One checkpoint folder for the whole job, although each node has its own disk."""
