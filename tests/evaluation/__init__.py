"""How well `recommend` predicts and chooses. docs/performance.md has the method and the results."""
