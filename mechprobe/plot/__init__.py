"""Figures, drawn from results alone."""

from mechprobe.plot.charts import curves, directions, dose_response, predictions, usage
from mechprobe.plot.diagrams import circuit
from mechprobe.plot.maps import heatmap, held_and_used, transfer_matrix
from mechprobe.plot.patterns import attention, transcripts
from mechprobe.plot.projection import pca
from mechprobe.plot.way import whole_way

__all__ = [
    "attention",
    "circuit",
    "curves",
    "directions",
    "dose_response",
    "heatmap",
    "held_and_used",
    "pca",
    "predictions",
    "transcripts",
    "transfer_matrix",
    "usage",
    "whole_way",
]
