"""What roles share to find and call each other: settings, the store, membership and wire formats."""
