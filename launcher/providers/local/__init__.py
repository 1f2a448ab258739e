"""Nodes as folders on this computer."""
