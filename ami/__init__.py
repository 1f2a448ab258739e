"""What goes into a node's boot. Imported as `launcher.bundled.ami`."""
