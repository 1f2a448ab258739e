"""The fault campaign: see docs/reliability.md."""
