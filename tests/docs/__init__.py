"""The manual's examples, commands and tables."""
