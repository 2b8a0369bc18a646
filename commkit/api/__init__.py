"""The public functions that are not ops."""
