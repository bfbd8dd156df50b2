"""Speed as a ratio to a baseline in the same run, and the other figures that the docs quote. Each yields rows."""
