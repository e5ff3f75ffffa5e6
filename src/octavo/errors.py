"""The errors that a user can cause."""


class OctavoError(Exception):
    """Something given to Octavo cannot be used. The message names it, the cause and a way out."""
