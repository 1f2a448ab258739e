"""Nodes as EC2 instances, known by their tags alone."""
