"""`report`: jobs, sweeps and other people's logs in; tables, CSV and charts out."""
