"""Stand-ins for the attention functions of other libraries. They only translate arguments."""
