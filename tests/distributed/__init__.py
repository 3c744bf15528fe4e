"""Context parallelism, on processes that talk over gloo on the loopback interface."""
