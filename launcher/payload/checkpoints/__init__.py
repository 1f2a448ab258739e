"""Shares a job's checkpoints among its nodes. Runs on Python 3.6, and needs boto3 only for S3."""
