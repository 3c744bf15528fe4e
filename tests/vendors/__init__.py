"""The vendor adapters, on doubles. A double shows that an adapter copes with a quirk, never that the vendor works."""
