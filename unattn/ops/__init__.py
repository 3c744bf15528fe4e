"""Runs a checked call: straight from a cached plan when eager, and through torch.library ops when traced."""
