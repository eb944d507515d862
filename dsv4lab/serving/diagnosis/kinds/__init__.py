"""Every kind of failure that a log can show."""

from dsv4lab.serving.diagnosis.kinds.kernels import KERNELS
from dsv4lab.serving.diagnosis.kinds.memory import MEMORY
from dsv4lab.serving.diagnosis.kinds.settings import SETTINGS

KINDS = {kind.name: kind for kind in (*MEMORY, *KERNELS, *SETTINGS)}
