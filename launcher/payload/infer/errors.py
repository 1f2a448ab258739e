class Refusal(Exception):
    """Written for the user. The other models and batch sizes are still measured."""


class Fatal(Exception):
    """The same, but nothing more can be measured."""
