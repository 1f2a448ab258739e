"""Nodes as the pods of Indexed Jobs."""
