"""What goes into a node's image and its boot. Imported as `launcher.bundled.ami`."""
