"""Prepare nodes, start tasks, follow them, judge and retry. Nothing here names a workload or a provider."""
