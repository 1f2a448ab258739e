"""Programs that run on nodes. They import nothing from launcher."""
