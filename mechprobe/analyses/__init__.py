"""Analyses: each gives every example a score at every cell."""

# What `sweep` can run by name, as the public name of its class.
ANALYSES = {
    "probe": "Probe",
    "transfer": "Transfer",
    "transfer_by_layer": "TransferByLayer",
    "transfer_by_task": "TransferByTask",
    "patch": "Patch",
    "knockout": "KnockoutMap",
    "circuit": "Circuit",
    "lens": "Lens",
    "accuracy": "Accuracy",
    "dose_response": "DoseResponse",
    "monitor": "Monitor",
    "erasure": "Erasure",
}
