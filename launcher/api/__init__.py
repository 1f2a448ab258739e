"""What users do, one module for each verb. The command line and the public Python names are built on these."""
