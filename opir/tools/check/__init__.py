"""`opir.check`: do providers and patterns compute what their op says?"""

from opir.tools.check.result import Cell, CheckResult, Failure, Status
from opir.tools.check.run import check

__all__ = ["Cell", "CheckResult", "Failure", "Status", "check"]
