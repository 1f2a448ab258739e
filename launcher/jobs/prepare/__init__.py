"""Get nodes ready for a job."""
