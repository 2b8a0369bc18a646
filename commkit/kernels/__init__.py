"""Launch plans, and the compiler that serves them."""
