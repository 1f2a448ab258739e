"""The Python interface: launch, Cluster, Job, attach, status, exec and terminate."""
