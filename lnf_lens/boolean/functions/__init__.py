"""Boolean functions: their truth tables, and the ways to write them."""
