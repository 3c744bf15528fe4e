"""Forward mode, second derivatives, torch.func and torch's other tools."""
