"""A file for each op or close family: its public function, and the Op that knows all about it.

In every function, `group` is a tuple of global ranks, a ProcessGroup, or None for the world.
`backend` is None for automatic selection, "name", "name:algorithm" or a CommBackend. Inputs are
left unchanged; the result is a new tensor, or `out`.
"""
