class ModelError(Exception):
    """One model or batch size cannot be measured, but the others still are. The text is for the user."""


class FatalError(Exception):
    """Nothing more can be measured. The text is for the user."""
