"""What all layers share: calls, ops, size classes, tensors, checks and settings."""
