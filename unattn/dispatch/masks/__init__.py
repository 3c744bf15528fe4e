"""What `explain` says of the keys that a call hides: the share of tiles, and a picture."""
