"""Programs that load a host. Each is sent as text, and runs there alone."""
