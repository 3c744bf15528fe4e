"""`unattn.patch`, which puts the stand-ins in the place of the originals."""
