"""Which provider serves a call."""
