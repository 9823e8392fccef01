"""`mechprobe report`."""

from pathlib import Path


def report(folder: Path, /, without_text: bool = False) -> None:
    """Rebuild report.html from stored results, with no model.

    Args:
        folder: The folder that was probe's --out, or one run's folder.
        without_text: Leave out the examples' text, and write report-without-text.html.
    """
    from mechprobe.reports.build import report_folder

    print(report_folder(folder, without_text=without_text))
