"""Reading a circuit off its result, and the files that other tools share."""

import json
from pathlib import Path

import networkx as nx
import pandas as pd
import xarray as xr

from mechprobe.analyses.circuits.graph import INPUT, LOGITS, ends_of
from mechprobe.errors import MechprobeError
from mechprobe.results.reading import check_result
from mechprobe.storage.files import PathLike, atomic_path

_TEST = ("effect", "effect_low", "effect_high", "effect_p_value")


def chosen_size(result: xr.Dataset, size: int | None = None) -> int:
    """The size that is asked for. By default it is that of the circuit whose edges were tested."""
    if "kept" not in result:
        raise MechprobeError("This result holds no circuit. Give what circuit returns.")
    sizes, leading = result["size"].values.tolist(), int(result.attrs["leading_size"])
    if size is None:
        return leading if leading in sizes else sizes[0]
    if size not in sizes:
        listed = ", ".join(map(str, sizes))
        raise MechprobeError(f"The result has no circuit of size {size!r}. Choose from {listed}.")
    return size


def edge_table(result: xr.Dataset, size: int) -> pd.DataFrame:
    """A row for each edge of one circuit, the largest effect or attribution first."""
    own = result.isel(edge=result.kept.sel(size=size).values)
    table = pd.DataFrame(map(ends_of, own.edge.values.tolist()), columns=["from", "to", "enters"])
    table.insert(0, "edge", own.edge.values)
    # The test and the halves speak of one circuit alone.
    names = (*_TEST, "attribution", "halves") if size == own.leading_size else ("attribution",)
    table = table.assign(**{name: own[name].values for name in names if name in own})
    first = [name for name in names if name in own][:1]
    return table.sort_values(first, key=abs, ascending=False, kind="stable", ignore_index=True)


def nodes_of(table: pd.DataFrame) -> set[str]:
    """The nodes that these edges touch."""
    return {*table["from"], *table["to"]}


def save_circuit(result: xr.Dataset, path: PathLike, size: int | None = None) -> None:
    """Write one circuit: as MIB's JSON to a `.json` file, or as GraphML to a `.graphml` file.

    The default `size` is the smallest that is faithful, or else the most faithful. MIB's file lists
    every edge of the model, with its attribution as its score.

    Raises:
        MechprobeError: The result has no such circuit, or the file's name ends otherwise.

    Example:
        found = mp.circuit(model, task, edges=["input->m0", "m0->logits"], max_pairs=12)
        mp.save_circuit(found, "circuit.graphml")
    """
    result, suffix = check_result(result), Path(path).suffix.lower()
    size = chosen_size(result, size)
    if suffix not in (".json", ".graphml"):
        raise MechprobeError(f"Can't tell what to write to {path}. End it in .json or .graphml.")
    table = edge_table(result, size)
    with atomic_path(path) as temporary:
        if suffix == ".json":
            temporary.write_text(json.dumps(_as_mib(result, size, nodes_of(table))))
        else:
            graph = nx.from_pandas_edgelist(table, "from", "to", True, nx.MultiDiGraph, "edge")
            nx.write_graphml(graph, temporary)


def edges_in(path: PathLike) -> list[str]:
    """The edges of the circuit in one of MIB's files."""
    try:
        edges = json.loads(Path(path).expanduser().read_bytes())["edges"]
        return [name for name, edge in edges.items() if edge["in_graph"]]
    except OSError as error:
        raise MechprobeError(f"Can't read {path}: {error.strerror}. Check its path.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise MechprobeError(
            f'{path} is not a circuit. It needs "edges", each with "in_graph", as in the '
            "circuit.json of a run."
        ) from None


def _as_mib(result: xr.Dataset, size: int, used: set[str]) -> dict[str, dict]:
    names, kept = result.edge.values.tolist(), result.kept.sel(size=size).values.tolist()
    scores = result.attribution.values.tolist() if "attribution" in result else map(float, kept)
    # Every node but the logits sends to them.
    senders = [ends_of(name)[0] for name in names if name.endswith(LOGITS)]
    return {
        "cfg": {
            "n_layers": result.sizes["layer"],
            "n_heads": result.sizes["head"],
            "parallel_attn_mlp": "m0" in senders and "a0.h0->m0" not in names,
            "d_model": int(result.d_model),
        },
        "nodes": {n: {"in_graph": n in {*used, INPUT, LOGITS}} for n in [*senders, LOGITS]},
        "edges": {
            name: {"score": score, "in_graph": inside}
            for name, score, inside in zip(names, scores, kept, strict=True)
        },
    }
