"""Figures, drawn from results alone."""

from mechprobe.plot.by_layer import curves, usage
from mechprobe.plot.maps import heatmap
from mechprobe.plot.patterns import attention
from mechprobe.plot.projection import pca

__all__ = ["attention", "curves", "heatmap", "pca", "usage"]
