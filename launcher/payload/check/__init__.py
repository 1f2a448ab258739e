"""Measures one node for `launcher check`, and judges nothing. It needs only Python 3.7."""
