"""The provider triton_rsag, and its kernel."""
