"""The public functions: they check the arguments and reduce them to one normal form, with layouts as views."""
