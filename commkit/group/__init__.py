"""Who is in a group, how its members agree, and what hardware they have."""
