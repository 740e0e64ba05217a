from importlib import metadata

import torch_npu
from npusim.target.installation import require_sole_owner


def test_libraries_can_look_up_the_version_of_torch_npu():
    assert metadata.version("torch_npu") == metadata.version("torch-npu") == torch_npu.__version__
    assert "torch_npu" not in {found.name for found in metadata.distributions()}
    require_sole_owner()
