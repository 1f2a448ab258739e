"""What is kept under LAUNCHER_HOME."""
