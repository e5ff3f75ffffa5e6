"""From the reference graph to a Program."""
