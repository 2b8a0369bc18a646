"""The way from a public function to a provider: eager, or as a node of a compiled graph."""
