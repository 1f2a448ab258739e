"""A matrix of jobs on one cluster for each type of machine."""
