"""Settings in, a checked Plan out. Changes nothing."""
