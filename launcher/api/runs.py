"""The former home of these verbs, until their callers import them from their own modules."""

from launcher.api.cancel import cancel
from launcher.api.logs import logs
from launcher.api.search import search
from launcher.api.status import run_statuses, status

__all__ = ["cancel", "logs", "run_statuses", "search", "status"]
