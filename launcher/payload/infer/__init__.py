"""The client of `launcher infer`. It needs Python 3.9, tritonclient and Pillow."""
