"""Results on disk: `result.nc` for programs, `cells.csv` for spreadsheets."""

from collections.abc import Hashable
from pathlib import Path

import pandas as pd
import xarray as xr

from mechprobe.errors import MechprobeError
from mechprobe.results.privacy import leave_out_text
from mechprobe.results.reading import cell_axes, check_result, columns, controls, score_of
from mechprobe.storage.files import PathLike, atomic_path
from mechprobe.storage.old_results import result_version

RESULT_FILE = "result.nc"
# Beside the result of an edited run: its map less that of the intact model.
DIFFERENCE_FILE = "difference.nc"


def save_result(result: xr.Dataset, path: PathLike, *, without_text: bool = False) -> None:
    """Write a result as netCDF, atomically, with checksums that expose later damage.

    `without_text` leaves out the examples' text and attention. Labels and the task's name stay.

    Raises:
        MechprobeError: This is no result, or the file can't be written.

    Example:
        mp.save_result(result, "result.nc")
    """
    result = leave_out_text(check_result(result)) if without_text else check_result(result)
    encoding = {
        name: {"zlib": True, "fletcher32": True}
        for name, variable in result.data_vars.items()
        if variable.ndim and variable.dtype.kind in "fiu"
    }
    # Built in memory: HDF5 reports a full disk late, and from its destructors.
    content = result.drop_encoding().to_netcdf(engine="h5netcdf", encoding=encoding)
    with atomic_path(path) as temporary:
        temporary.write_bytes(content)


def load_result(path: PathLike) -> xr.Dataset:
    """Open a stored result, from its file or its run's folder.

    Returns:
        The result, in today's format.

    Raises:
        MechprobeError: The file is missing or damaged, holds something else, or is of a later
            version.

    Example:
        mp.save_result(result, "result.nc")
        mp.load_result("result.nc").bits
    """
    path = Path(path).expanduser()
    file = path / RESULT_FILE if path.is_dir() else path
    if not file.is_file():
        raise MechprobeError(f"{file} doesn't exist. Give a run's folder or its {RESULT_FILE}.")
    try:
        result = xr.load_dataset(file, engine="h5netcdf")
    except Exception as error:  # A damaged file surfaces as any of several of h5py's errors.
        raise MechprobeError(
            f"{file} is damaged, or is not a result ({error}). Run its command again."
        ) from error
    if result_version(result) is None:
        raise MechprobeError(f"{file} is not a mechprobe result. Give a run's {RESULT_FILE}.")
    return check_result(result, file)


def cell_table(result: xr.Dataset) -> pd.DataFrame:
    """What `cells.csv` holds."""
    axes, score = cell_axes(result), score_of(result).name
    table: dict[Hashable, xr.DataArray] = {}
    for axis in axes:
        along = [name for name in result.coords if result[name].dims == (axis,)]
        table |= {name: result[name] for name in dict.fromkeys([axis, *along])}
    table |= {name: column.values for name, column in columns(result).items()}
    for control in controls(result):
        table[f"{control}_{score}"] = result[f"control_{score}"].sel(control=control)
    shape = {axis: result.sizes[axis] for axis in axes}
    return pd.DataFrame(
        {name: v.variable.set_dims(shape).values.ravel() for name, v in table.items()}
    )
