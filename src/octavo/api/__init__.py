"""The public stages, and the module that they return."""
