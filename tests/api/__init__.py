"""The public functions and the command, as users call them."""
