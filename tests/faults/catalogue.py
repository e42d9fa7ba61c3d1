"""Every fault, by its name."""

from tests.faults.clock_faults import CLOCK_FAULTS
from tests.faults.disk_faults import DISK_FAULTS
from tests.faults.lost_tails import LOST_TAILS
from tests.faults.network_faults import NETWORK_FAULTS
from tests.faults.partitions import PARTITIONS
from tests.faults.server_faults import SERVER_FAULTS

_KINDS = SERVER_FAULTS, NETWORK_FAULTS, CLOCK_FAULTS, LOST_TAILS, DISK_FAULTS, PARTITIONS
FAULTS = {fault.name: fault for kind in _KINDS for fault in kind}


def faults_on(layout):
    return [name for name, fault in FAULTS.items() if fault.layout == layout]
