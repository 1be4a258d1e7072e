"""What all checks use: questioning hosts, starting loads, and turning figures into findings."""
