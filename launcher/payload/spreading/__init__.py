"""The program through which nodes pass an upload on to each other. It runs under Python 3.6."""
