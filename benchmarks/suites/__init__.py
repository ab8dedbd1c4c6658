"""Each module here defines `CASES`, a list of `harness.Case`."""
