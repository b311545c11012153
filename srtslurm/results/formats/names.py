"""What other tools' launchers write into the names of files and folders, as clients do not know what they measured."""

import re

from srtslurm.results.files import Row, gpu_labels
from srtslurm.results.formats.inferencex import single_node_labels

_CONCURRENCY = re.compile(r"conc(?:urrency)?_?(\d+)[^/]*(/[^/]*)?$")
_GPUS = re.compile(r"_gpus_(\d+)(?:_ctx_(\d+)_gen_(\d+))?")
_LENGTHS = re.compile(r"isl_(\d+)_osl_(\d+)")
_INFERENCEX = re.compile(
    r"(?P<model_prefix>[^_]+)_(?P<isl>\d+)k(?P<osl>\d+)k_(?P<precision>[^_]+)_(?P<backend>[^_]+)_tp(?P<tp>\d+)"
    r"(?:-pp(?P<pp>\d+))?(?:-dcp\d+)?(?:-pcp(?P<pcp_size>\d+))?-ep(?P<ep>\d+)-dpa(?P<dp_attention>[a-z]+)"
    r"_disagg-false_spec-(?P<spec_decoding>.+?)(?:_conc|$)"
)


def concurrency_in(path: str) -> int | None:
    """The concurrency in the name of a file or of its folder."""
    found = _CONCURRENCY.search(path)
    return int(found[1]) if found else None


def name_labels(folder: str, name: str) -> Row:
    labels: Row = {}
    if found := _LENGTHS.search(folder.rpartition("/")[2]):
        labels |= {"isl": int(found[1]), "osl": int(found[2])}
    if found := _GPUS.search(name):
        labels |= gpu_labels(*(int(count or 0) for count in found.groups()))
    elif found := _INFERENCEX.match(name):
        labels |= {key: found[key] for key in ("model_prefix", "precision", "backend", "spec_decoding")}
        labels |= {"isl": int(found["isl"]) * 1024, "osl": int(found["osl"]) * 1024}
        labels |= single_node_labels(found.groupdict())
    return labels
