"""CommBackend, and one module a provider."""
