"""Planning and applying: look once, then touch only what differs."""
