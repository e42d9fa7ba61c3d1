"""Every fault, by its name."""

from tests.faults.clock_faults import CLOCK_FAULTS
from tests.faults.network_faults import NETWORK_FAULTS
from tests.faults.server_faults import SERVER_FAULTS

FAULTS = {fault.name: fault for fault in (*SERVER_FAULTS, *NETWORK_FAULTS, *CLOCK_FAULTS)}


def faults_on(layout):
    return [name for name, fault in FAULTS.items() if fault.layout == layout]
