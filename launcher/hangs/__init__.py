"""Say where the ranks of a job are, which one the others wait for, and whether the job has stalled."""
