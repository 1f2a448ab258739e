"""Why a job was slow: steps and samples in, findings out. Nothing here reads a file."""
