"""Makes the tests' many Python processes start faster. scripts/test installs this, and RIG_LEAN_IMPORTS turns it on.

TensorFlow and the trainers load every optional package that they find, which doubles their start. The test
environment has these packages for other tests. A node that `ami build` made has none of them.
"""

import atexit
import gc
import os
import sys

FRAMEWORKS = ("tensorflow", "keras", "tf_keras", "torch", "transformers", "lightning", "accelerate")
OPTIONAL = ("jax", "scipy", "matplotlib", "pandas", "IPython")


class FirstFramework:
    """An import hook that finds nothing, and only notices when the first framework is imported."""

    has_acted = False

    def find_spec(self, name, path, target=None):
        if name in FRAMEWORKS and not self.has_acted and "tests.conftest" not in sys.modules:
            self.has_acted = True
            hide([package for package in OPTIONAL if package not in sys.modules])
            os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # Spinning threads take the other tests' cores.
            gc.set_threshold(500_000)
            atexit.register(gc.freeze)  # Or Python's last collection walks through the whole framework.


def hide(packages):
    from importlib import metadata

    def distribution(name, find=metadata.distribution):
        if name in packages:
            raise metadata.PackageNotFoundError(name)
        return find(name)

    metadata.distribution = distribution
    sys.modules.update(dict.fromkeys(packages))


gc.set_threshold(50_000)
sys.meta_path.insert(0, FirstFramework())
