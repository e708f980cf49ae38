"""How a job's processes find each other: who is a member, what the store says, and calls to peers."""
