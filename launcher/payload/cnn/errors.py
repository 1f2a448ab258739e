"""Mistakes in what the user gave. Another attempt would not help, and the launcher knows that by each label."""


class Refusal(Exception):
    label: str


class BadFlag(Refusal):
    label = "Flags parsing error"


class BadModel(Refusal):
    label = "Bad model"


class BadData(Refusal):
    label = "Bad data"


class BadCheckpoint(Refusal):
    label = "Bad checkpoint"


class CannotSave(Refusal):
    label = "Cannot save"
