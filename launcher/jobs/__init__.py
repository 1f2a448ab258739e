"""Prepare nodes, start tasks, follow them, judge and retry. Names no role, workload or provider."""
