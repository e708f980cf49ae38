"""A job that trains nothing and only hands out records. MasterClient talks to it."""
