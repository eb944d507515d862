"""Gathers scenarios, so that torch and Triton are imported once for all of them."""

from draft_draws import *  # noqa: F403
from indexer_keys import *  # noqa: F403
from offload_race import *  # noqa: F403
from routing_lanes import *  # noqa: F403
from selection_order import *  # noqa: F403
