"""No scheduler (`kind: none`): jobs reach their hosts over SSH."""
