"""Each runtime of the race, set up to do its best."""
