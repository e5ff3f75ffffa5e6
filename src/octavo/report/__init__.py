"""What was done to each layer and why, as plain data and its views."""
