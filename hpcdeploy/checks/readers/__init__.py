"""Pure readers of other programs' output."""
