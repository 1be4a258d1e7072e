"""The commands and their flags. Each hands over to a module that is imported only when it runs."""
