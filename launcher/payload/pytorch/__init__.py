"""The bundled PyTorch benchmark. It runs on the nodes as one process for each device."""
