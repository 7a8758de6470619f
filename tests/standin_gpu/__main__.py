"""Run a command on the stand-in GPU: python -m tests.standin_gpu COMMAND [ARGUMENT ...]"""

import os
import sys
from pathlib import Path

from tests.standin_gpu.build import HERE, LIBRARY, build

if len(sys.argv) < 2:
    sys.exit(__doc__)
build()
root = HERE.parents[1]
variables = {
    "LD_PRELOAD": str(LIBRARY),
    "TRITON_LIBCUDA_PATH": str(LIBRARY.parent),
    "PATH": os.pathsep.join([str(HERE / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
    "PYTHONPATH": os.pathsep.join(map(str, [HERE / "startup", root / "src", root])),
    # cuDNN has no stand-in. Without this, torch prefers its attention on an H100.
    "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
    # Apart from a real GPU's, which must not get kernels that were tuned here.
    "TORCHINDUCTOR_CACHE_DIR": str(LIBRARY.with_name("inductor")),
    "STANDIN_GPU": "1",
}
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | variables)
