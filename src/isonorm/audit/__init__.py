"""Probes for known faults in normalization and quantization kernels. They run on any implementation."""

from isonorm.audit.comparison import Difference
from isonorm.audit.probe import Finding
from isonorm.audit.runner import Report, audit, compare

__all__ = ["Difference", "Finding", "Report", "audit", "compare"]
