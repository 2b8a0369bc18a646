"""A file for each op or close family: its public function, and the Op that describes its calls."""
