"""Python runs this in every process of the engine, since its folder is on PYTHONPATH."""

import emulation

emulation.install()
