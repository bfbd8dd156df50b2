"""What trained heads compute, and which of them are needed."""
