"""Plans as manifests that run without the launcher, and the programs that those carry."""
