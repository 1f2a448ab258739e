"""Mistakes in what the user gave. Another attempt would not help, and the launcher knows that by each label."""


class UserError(Exception):
    label: str


class BadFlag(UserError):
    label = "Flags parsing error"


class BadModel(UserError):
    label = "Bad model"


class BadData(UserError):
    label = "Bad data"


class BadCheckpoint(UserError):
    label = "Bad checkpoint"


class CannotSave(UserError):
    label = "Cannot save"
