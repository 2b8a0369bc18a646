"""The `commkit` command."""
