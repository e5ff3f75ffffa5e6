"""Where a call's time goes, and how far each layer is from the machine's limit. Needs no torch."""
