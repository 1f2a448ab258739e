"""Machines that the user already has, reached over SSH and never powered off."""
