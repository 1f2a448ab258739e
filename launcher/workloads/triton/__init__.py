"""Inference on a Triton server."""
