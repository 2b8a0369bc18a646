"""Memory that a group shares."""
