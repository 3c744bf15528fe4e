"""Context parallelism: attention over sequences whose tokens are spread across ranks."""
