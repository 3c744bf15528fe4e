"""Selection, rewrites, tuning and the first-use check."""
