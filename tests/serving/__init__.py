"""What an inference engine needs: `out=`, the rules for pages, shared prefixes and batch invariance."""
