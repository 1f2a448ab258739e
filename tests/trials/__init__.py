"""Seeded trials of the launcher's diagnoses: real PyTorch and TensorFlow on the simulated EC2, with planted faults."""
