# The public names. `__init__.py` reads this file, and imports each name when it is first used.
from . import plot, tasks, toy
from .analyses.analysis import Analysis
from .analyses.arrays import as_activations
from .analyses.behaviour.accuracy import Accuracy, accuracy
from .analyses.behaviour.repair import fit_adapter
from .analyses.behaviour.reply import reply
from .analyses.behaviour.steering import DoseResponse, dose_response
from .analyses.capture import activations_of, capture
from .analyses.circuits.circuit import Circuit, circuit
from .analyses.circuits.stored import save_circuit
from .analyses.comparing.compare import compare
from .analyses.erasure.erasure import Erasure, erasure
from .analyses.knockout.knockout import KnockoutMap, knockout
from .analyses.lens.lens import Lens, lens
from .analyses.monitoring.monitor import Monitor, monitor
from .analyses.patching.patch import Patch, patch
from .analyses.probing.probe import Probe, probe
from .analyses.summaries import hardest, summary_of
from .analyses.transfer.fit import fit_probes
from .analyses.transfer.frozen import load_probes
from .analyses.transfer.matrices import (
    TransferByLayer,
    TransferByTask,
    transfer_by_layer,
    transfer_by_task,
)
from .analyses.transfer.transfer import Transfer, transfer
from .datasets.read import read_tasks
from .edits.adapter import load_adapter
from .edits.edit import Edit, PositionalEdit
from .edits.erase import Erase
from .edits.gap import Gap
from .edits.hook import Hook
from .edits.knockout import Knockout
from .edits.selection import Selection, only_at
from .edits.skip import Skip
from .edits.steer import Project, Steer
from .errors import MechprobeError
from .generation.generate import generate
from .locations.sites import check_site, hook_name
from .models.loading.load import load_model
from .probes.estimate import v_information
from .reports.build import report
from .results.activations import load_activations
from .results.measures import Measure
from .results.schema import Axis
from .results.store import load_result, save_result
from .summaries.summary import Answer, Summary
from .sweeps.sweep import sweep
from .tasks.task import ProbeTask
from .toy.train import train_toy

__version__: str
