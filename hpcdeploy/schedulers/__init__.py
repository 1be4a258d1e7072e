"""What hpcdeploy knows about each scheduler."""
