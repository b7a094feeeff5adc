"""Drives the release binary with the official SDKs. `testbed/README.md` gives the method."""
