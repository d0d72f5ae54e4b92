"""Planning, capturing and storing device graphs."""
