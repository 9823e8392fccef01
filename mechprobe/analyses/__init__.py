"""Analyses: each gives every example a score at every location."""

# What `sweep` can run by name. A new analysis is one more row.
ANALYSES = {
    "probe": "mechprobe.analyses.probe:Probe",
    "transfer": "mechprobe.analyses.transfer.transfer:Transfer",
    "transfer_by_layer": "mechprobe.analyses.transfer.matrices:TransferByLayer",
    "transfer_by_task": "mechprobe.analyses.transfer.matrices:TransferByTask",
    "patch": "mechprobe.analyses.patch:Patch",
    "lens": "mechprobe.analyses.lens:Lens",
}
