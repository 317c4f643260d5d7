"""What the Responses and Messages APIs share, as both translate into chat requests."""
