"""The layer between the public functions and the router."""
