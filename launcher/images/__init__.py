"""Builds of the image that nodes boot."""
