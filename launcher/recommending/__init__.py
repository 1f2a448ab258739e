"""`recommend`: a sweep that chooses its own cells, to find the cheapest cluster for a training."""
