"""The parts of the conformance suite: `check(case, backend, device)` for each case of `catalogue` or `sweep`."""
