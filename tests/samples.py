"""Files that people published. They are not part of the project, so tests skip where they are absent."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SAMPLES = ROOT.parent / "shared" / "samples"
FASHION = Path("/usr/share/datasets/fashion-mnist").absolute()  # Wine needs the drive too

needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="needs the published samples")
needs_fashion = pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
