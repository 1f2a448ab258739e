"""Move a job's files: uploads, downloads and S3."""
