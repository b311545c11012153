"""Downloads a model from the hub as an entry of the cache: `loadgen.download REPOSITORY REVISION`, under cache.fill.

It is in this package because it needs the hub's client, which is staged with the load generator's libraries.
"""

import os
import shutil
import sys
from pathlib import Path

from srtslurm.cache.fill import DRAFT_VARIABLE
from srtslurm.cache.hub import FILES, REVISION

_OTHER_FORMATS = ["original/*", "metal/*", "onnx/*", "*.onnx", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*.tflite"]
_PICKLES = ["*.bin", "*.pt", "*.pth"]


def current_revision(repository: str, endpoint: str | None = None, timeout_s: float = 60) -> str:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(repository, "config.json", endpoint=endpoint)
    return get_hf_file_metadata(url, timeout=timeout_s).commit_hash or "main"


def download(repository: str, revision: str, draft: Path) -> None:
    from huggingface_hub import snapshot_download

    if revision == "main":
        revision = current_revision(repository)
    folder = draft / FILES
    snapshot_download(repository, revision=revision, local_dir=folder, ignore_patterns=_OTHER_FORMATS + _PICKLES)
    if not any(folder.glob("*.safetensors")):
        snapshot_download(repository, revision=revision, local_dir=folder, ignore_patterns=_OTHER_FORMATS)
    shutil.rmtree(folder / ".cache", ignore_errors=True)
    (draft / REVISION).write_text(revision)


def main(repository: str, revision: str) -> int:
    try:
        download(repository, revision, Path(os.environ[DRAFT_VARIABLE]))
    except Exception as error:  # the hub's client raises its HTTP library's errors, which differ by version
        cause = " ".join(str(error).split())[:200]
        fix = "check its name, HF_TOKEN and the nodes' way to the hub, or give the model as a folder"
        print(f"error: cannot fetch the model {repository} ({cause}); {fix}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
